"""The monitoring state of each of the application's code objects."""

import weakref
from types import CodeType

from .bytecode import Analysis, analyze_code


class WatchedCode:
    """
    Attributes:
        analysis: None until a shadow runs the code, or live code has called it often.
        is_prepared: The monitor no longer needs its first tool's `PY_START` event.
        is_armed: The events for its sites are enabled.
        is_cancelling: A shadow that is past its deadline is running it.
        live_hit_count, live_entry_count: Live code's callbacks since the events were enabled.
    """

    analysis: Analysis | None = None
    is_prepared = is_armed = is_cancelling = False
    live_hit_count = live_entry_count = 0

    def __init__(self, code: CodeType) -> None:
        key, remove = id(code), watched_codes.pop
        self.get_code = weakref.ref(code, lambda _: remove(key, None))


watched_codes: dict[int, WatchedCode] = {}  # by id, since code objects compare by value


def watch_code(code: CodeType) -> WatchedCode:
    return watched_codes.get(id(code)) or watched_codes.setdefault(id(code), WatchedCode(code))


def get_analysis(code: CodeType) -> Analysis:
    if (watched := watch_code(code)).analysis is None:
        analysis = analyze_code(code)
        watched.analysis = watched.analysis or analysis  # another thread may have finished first
    return watched.analysis
