"""Faster operations for a CUDA device."""
