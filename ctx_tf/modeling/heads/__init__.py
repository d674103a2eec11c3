"""The RoI heads, each with its losses."""
