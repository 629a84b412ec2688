"""Caches: a shadow reads what the serving function read, and never what it stored."""
