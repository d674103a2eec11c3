"""NumPy boxes, masks, detections and class mappings."""
