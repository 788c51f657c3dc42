"""Exporting the model that generates text for upgrades, the `detail` query and `ask`."""
