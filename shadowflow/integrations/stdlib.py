"""The guards, thread propagation and randomness. It is always installed."""

import gc

from .._recording import randomness, threads
from .._recording.guards import audit, interpreter, output, patched_calls, sockets
from .._recording.guards.monitor import monitor
from .._recording.patching import Hook
from .._runtime.imports import on_garbage_collection
from .base import Integration

INTEGRATION = Integration(
    private_names={
        "concurrent.futures.thread": "_threads_queues",
        "concurrent.futures.thread:ThreadPoolExecutor": (
            "_adjust_thread_count _create_worker_context _max_workers _threads"
        ),
        "importlib._bootstrap": "_find_and_load _module_locks",
        "contextlib:_RedirectStream": "_new_target _old_targets _stream",
        "tempfile": "_candidate_tempdir_list",
        "warnings": "_filters_mutated _warnings_context",
        "warnings:catch_warnings": "_filter _record _saved_context",
    },
    patches=[
        Hook(
            "threading",
            lambda _: gc.callbacks.append(on_garbage_collection),
            lambda _: gc.callbacks.remove(on_garbage_collection),
        ),
        Hook("threading", lambda _: monitor.install(), lambda _: monitor.uninstall()),
        *threads.PATCHES,
        *audit.PATCHES,
        *interpreter.PATCHES,
        *output.PATCHES,
        *patched_calls.PATCHES,
        *sockets.PATCHES,
        *randomness.PATCHES,
    ],
)
