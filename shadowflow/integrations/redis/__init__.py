"""redis-py. A pipeline is recorded command by command, so it matches an equivalent loop."""
