"""Keeps a shadow from changing the process. docs/architecture.md describes how the parts fit."""
