"""Objectives: the parts that give the main loss."""
