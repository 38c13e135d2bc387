"""Traces a pass and its gradient once, and lets `torch.compile` fuse them."""
