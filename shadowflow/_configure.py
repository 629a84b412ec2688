"""Changes the process-wide settings."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from ._settings import settings
from ._validation import (
    validate_flags,
    validate_integer,
    validate_list,
    validate_number,
    validate_seconds,
)
from .integrations.loader import OPTIONAL_NAMES, import_integration, loader
from .integrations.sql.slots import close_idle_connections

_UNCHANGED: Any = sentinel("UNCHANGED")


def configure(
    *,
    enabled: bool = _UNCHANGED,
    cpu_budget: float | None = _UNCHANGED,
    memory: int | None = _UNCHANGED,
    db_connections: int = _UNCHANGED,
    exit_drain: float | timedelta = _UNCHANGED,
    integrations: Iterable[str] | None = _UNCHANGED,
) -> None:
    """Change the given settings, for every flow in this process. If any is invalid, none changes.

    Args:
        enabled: The kill switch. `SHADOWFLOW_DISABLED=1` starts with it off.
        cpu_budget: The fraction of one core for all shadows together (0.05), or None for no limit.
        memory: Roughly the bytes that all shadows may hold (256 MiB), or None for no limit.
        db_connections: How many connections shadows may hold to each database (2).
        exit_drain: How long the process waits for running shadows as it exits (2 seconds).
        integrations: Their names, or None for those whose package the application imports.
    """
    changes = {name: value for name, value in locals().items() if value is not _UNCHANGED}
    if "enabled" in changes:
        validate_flags(enabled=enabled)
    if changes.get("cpu_budget") is not None:
        expected = "a fraction of one core, above 0 and at most 1, or None"
        changes["cpu_budget"] = validate_number("cpu_budget", cpu_budget, expected, 1e-12, 1)
    if changes.get("memory") is not None:
        validate_integer("memory", memory, 1)
    if "db_connections" in changes:
        validate_integer("db_connections", db_connections, 0)
    if "exit_drain" in changes:
        changes["exit_drain"] = validate_seconds("exit_drain", exit_drain, 0)
    if changes.get("integrations") is not None:
        changes["integrations"] = _validate_integrations(integrations)
    for name, value in changes.items():
        setattr(settings, name, value)
    if (settings.enabled and "enabled" in changes) or (
        loader.is_started and "integrations" in changes
    ):
        loader.install_all()
    if not settings.enabled or "db_connections" in changes:
        close_idle_connections()


def _validate_integrations(integrations: object) -> tuple[str, ...]:
    names = validate_list("integrations", integrations, "a list of names or None")
    for name in names:
        if name not in OPTIONAL_NAMES:
            raise ValueError(f"integrations takes names from {list(OPTIONAL_NAMES)}, not {name!r}")
        try:
            import_integration(name).verify_versions()
        except ImportError as error:
            raise ImportError(f"the {name} integration cannot start: {error}") from error
    return names
