"""Optional rewrites of a serving graph."""
