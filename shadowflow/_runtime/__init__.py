"""Runs jobs in the background: admission, the executor, deadlines, GIL priority, fork and exit."""
