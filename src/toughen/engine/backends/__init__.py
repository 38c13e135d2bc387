"""The ways to run a model: as it is, or tuned for its device."""
