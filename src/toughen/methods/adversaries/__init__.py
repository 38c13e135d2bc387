"""How the adversarial images are made."""
