"""The input reader, the parser and augmentations."""
