"""Pre-labelling: detections written as a dataset that labelling tools and `convert` read."""
