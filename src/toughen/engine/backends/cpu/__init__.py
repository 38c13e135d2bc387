"""Faster operations for a CPU."""
