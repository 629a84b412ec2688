"""Matches a shadow's connection to a recorded live connection."""

from ..._context import ShadowRun
from ..._recording.replayer import get_replayer
from .channel import CONNECTION_INFO
from .read_only import ConnectionOpener, ReadOnlyConnection
from .recorded_connection import PROCESS_TOKEN, ConnectionInfo, RecordedConnection, Scope
from .session_settings import get_database_label, read_settings


class _ConnectionsByKey(dict[object, ReadOnlyConnection]):
    """One shadow's real connections, by `ConnectionOpener.key`."""


class _ResolvedInfos(dict[tuple[str, int | None], ConnectionInfo]):
    """One replayer's results of `ConnectionTarget.get_info`, by connection name and id."""


def _get_resolved_infos() -> _ResolvedInfos:
    return replayer.get_state(_ResolvedInfos) if (replayer := get_replayer()) else _ResolvedInfos()


def _get_recorded_infos() -> list[ConnectionInfo]:
    interactions = replayer.recording.interactions if (replayer := get_replayer()) else ()
    return [item.request for item in interactions if item.channel is CONNECTION_INFO]


class ConnectionTarget:
    """The database that a shadow's connection addresses.

    Args:
        name: The `RecordedConnection.name` of the corresponding live connections.
        opener: Opens `read_only`, the real connection for reads that were not recorded.
        info: Describes the live connection, in case the serving function did not use it.
        live: The one live connection that it replaces, if known. It supplies `info`.
    """

    scope: Scope = ()  # inherited by the next connection to this target

    def __init__(
        self,
        shadow: ShadowRun,
        name: str,
        opener: ConnectionOpener,
        *,
        info: ConnectionInfo | None = None,
        live: RecordedConnection | None = None,
    ) -> None:
        connections = shadow.get_state(_ConnectionsByKey)
        if opener.key not in connections:
            connections[opener.key] = ReadOnlyConnection(shadow, opener)
        self.read_only = connections[opener.key]
        self.name = name
        self.live_info = live.info if live else info
        self._live_id = id(live) if live else None

    def get_info(self) -> ConnectionInfo:
        resolved, key = _get_resolved_infos(), (self.name, self._live_id)
        if key not in resolved:
            resolved[key] = self.find_recorded_info() or self.live_info or self._read_info()
        return resolved[key]

    def find_recorded_info(self) -> ConnectionInfo | None:
        infos = sorted(_get_recorded_infos(), key=lambda info: info["connection"] != self._live_id)
        resolved = _get_resolved_infos().items()
        matched_names = [info.get("name") for (name, _), info in resolved if name != self.name]
        matches = [info for info in infos if info["name"] == self.name]
        # Names differ in a case from another process, so connections match in order of first use.
        unmatched = [info for info in infos if info["name"] not in matched_names]
        matches += [info for info in unmatched if info["process"] is not PROCESS_TOKEN]
        return matches[0] if matches else None

    def _read_info(self) -> ConnectionInfo:
        label = self.name
        if _get_recorded_infos():  # another framework or engine may address the same database
            with self.read_only.acquire() as opened:
                label = get_database_label(opened.raw, read_settings(opened.raw))
        return {"database": label, "settings": {}, "facts": {}}
