"""Layers for any detector.

They are `tf_keras` (Keras 2) layers, as the Model Garden's are, but do not import the Model Garden.
They do not work in Keras 3, which `tf.keras` is by default: its functional models reject them, and
its subclassed models run them but never train their weights.

Boxes are float32 ymin, xmin, ymax, xmax, in any one unit. The context layers use built-in
operations and need no XLA. Context refinement compiles under `jit_compile=True` only for a fixed
number of regions, at most 384 per image.
"""
