"""Config dataclasses and the registered experiments."""
