"""One module for each annotation format, their registry, and their shared helpers."""
