"""The modes of the command line as functions, which `ctx_tf` exports.

Bad input raises `UserError`. Each function imports only what it needs: `convert` runs without
TensorFlow, and `predict` on an export without the Model Garden.
"""
