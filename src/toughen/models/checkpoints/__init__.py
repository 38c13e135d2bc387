"""Other people's weight files."""
