"""Process-wide state that every layer may read."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ._comparison import Comparison


@dataclass(slots=True)
class Settings:
    """The parameters of `shadowflow.configure`."""

    enabled: bool
    cpu_budget: float | None = 0.05
    memory: int | None = 256 * 2**20
    db_connections: int = 2
    exit_drain: float = 2.0
    integrations: tuple[str, ...] | None = None


_disabled = os.environ.get("SHADOWFLOW_DISABLED", "").strip().lower()
settings = Settings(enabled=_disabled in ("", "0", "false", "no", "off"))

type Collector = Callable[[Comparison, Any], None]
"""A test's callback, which receives each comparison and its `Result`."""

captures: list[tuple[tuple[object, ...], Collector]] = []
"""The flows (empty for all) and the collector of each open `testing.capture` block."""


class Observer(Protocol):
    def count_comparison(self, comparison: Comparison) -> None: ...

    def count_drops(self, flow: str, milestone: str | None, reason: str, count: int) -> None: ...


observers: list[Observer] = []
"""Metric exporters. They are called off the caller's thread, for every flow."""
