"""What loss is taken on the adversarial images."""
