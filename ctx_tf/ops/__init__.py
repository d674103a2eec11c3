"""Tensor functions without weights: IoU, box coding, NMS, RoIAlign, neighbor search and padding.

Unless a function says otherwise, boxes are float32 ymin, xmin, ymax, xmax in pixels of the resized
image, and `image_sizes` is float32 [B, 2], each image's height and width without padding.
"""
