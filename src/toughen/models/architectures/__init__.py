"""toughen's own networks."""
