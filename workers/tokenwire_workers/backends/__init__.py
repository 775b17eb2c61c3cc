"""The ways to run a model, behind the interface in `interface`."""
