"""Loss functions, target assignment and sampling. The heads in `modeling` call them.

Each loss is normalized within its image and returned as [B], so a batch gives the same gradient
however it is divided among replicas.
"""
