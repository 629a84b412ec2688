"""A uWSGI mule, which has the master's worker id but is never forked."""

import threading

import structlog
from faulty_candidates import compute_square, flow

with structlog.contextvars.bound_contextvars(kind="mule"):
    flow.compare(compute_square, compute_square, 1)
threading.Event().wait()
