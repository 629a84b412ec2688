"""Copies the values that a shadow receives."""
