"""Plumbing that every package shares. Its modules are imported one by one, as only some need torch."""
