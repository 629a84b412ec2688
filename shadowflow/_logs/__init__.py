"""The only code that logs."""
