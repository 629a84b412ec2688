"""Serializes values as JSON data for cases, and deserializes them."""
