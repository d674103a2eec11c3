"""The settings of a new model that follow from its data and devices. `rules` has the constants."""
