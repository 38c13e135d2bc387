"""Add-ons: the parts that add a loss term or shape the update in another way."""
