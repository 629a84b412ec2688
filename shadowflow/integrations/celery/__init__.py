"""Records Celery tasks, and isolates a shadow from the running task."""
