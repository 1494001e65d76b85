"""One folder a model: its adapter and a file for each network."""
