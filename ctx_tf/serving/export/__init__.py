"""Export formats and their directory layout."""
