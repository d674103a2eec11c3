"""The context modules of the detector."""
