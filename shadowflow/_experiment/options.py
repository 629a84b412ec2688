"""The validated options that all of a flow's experiments share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .._comparison import Comparison
from .._logs.events import FlowLogger
from .._recording.allowlist import Allowlist
from .._settings import Collector
from .._values.rules import Rules
from ..integrations.sql.overlay.pins import SnapshotDemand

if TYPE_CHECKING:
    from .corpus import Corpus


@dataclass(frozen=True, slots=True, repr=False, kw_only=True)
class Options:
    rules: Rules
    normalize: Callable[[Any], object] | None
    compare_errors: bool
    compare_iterators: bool
    recheck: bool
    capture_inputs: bool
    forward_logs: bool
    share: tuple[object, ...]
    allowlist: Allowlist
    timeout: float
    logger: FlowLogger
    hooks: tuple[Callable[[Comparison], object], ...]
    keeps_messages: bool  # an exception's message can be read: it is encrypted, or this is a test
    snapshot_demand: SnapshotDemand = field(default_factory=SnapshotDemand)
    corpus: Corpus | None = None
    collectors: tuple[Collector, ...] = ()
