"""Isolates a shadow from the live trace and error scope."""
