"""What else shapes the update."""
