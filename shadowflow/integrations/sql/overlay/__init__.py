"""Evaluates both sides' SQL against a snapshot from before the call, and executes none of it."""
