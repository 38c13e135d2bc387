"""Adversaries: the parts that make the adversarial images."""
