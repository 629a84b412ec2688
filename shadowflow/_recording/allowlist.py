"""The destinations that a flow's `allow` option opens to its shadows."""

import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

_EXPECTED = 'allow takes "*", URL prefixes, "host:port" addresses and absolute paths'
_DEFAULT_PORTS = {"http": 80, "https": 443}


def _get_origin(url: SplitResult) -> tuple[str, str, int | None]:
    return url.scheme, url.hostname or "", url.port or _DEFAULT_PORTS.get(url.scheme)


def _resolve_host(host: str) -> set[str]:
    with suppress(OSError, UnicodeError):
        return {str(info[4][0]) for info in socket.getaddrinfo(host, None)}
    return set()


class Allowlist:
    def __init__(self, entries: Iterable[str | os.PathLike[str]] = ()) -> None:
        self.allows_everything = False
        self._urls: list[SplitResult] = []
        self._addresses: set[tuple[str, int | None]] = set()
        self._resolved: set[tuple[str, int | None]] = set()
        self._paths: list[Path] = []
        for entry in entries:
            if not isinstance(entry, str | os.PathLike):
                raise TypeError(f"{_EXPECTED}, not {type(entry).__name__}")
            try:
                self._add_entry(entry)
            except ValueError:
                raise ValueError(f"{_EXPECTED}, not {entry!r}") from None

    def _add_entry(self, entry: str | os.PathLike[str]) -> None:
        if entry == "*":
            self.allows_everything = True
        elif not isinstance(entry, str) or os.path.isabs(entry):
            self._paths.append(Path(entry).resolve())
        else:
            url = urlsplit(entry if "://" in entry else f"//{entry}")
            scheme, host, port = _get_origin(url)
            if not (host and port) or (url.path and not scheme):
                raise ValueError
            if scheme in _DEFAULT_PORTS:
                self._urls.append(url)
            else:
                self._addresses.add((host, port))

    def covers_url(self, url: str) -> bool:
        """A prefix ends where a segment does, so `/query` does not cover `/query-log`."""
        if self.allows_everything or not (self._urls or self._addresses):
            return self.allows_everything
        requested = urlsplit(url)
        _, host, port = origin = _get_origin(requested)
        is_direct = ".." not in unquote(requested.path).split("/")
        return self.covers_address(host, port) or any(
            is_direct
            and origin == _get_origin(prefix)
            and f"{requested.path}/".startswith(prefix.path.rstrip("/") + "/")
            and f"{requested.query}&".startswith(prefix.query and f"{prefix.query}&")
            for prefix in self._urls
        )

    def covers_address(self, host: str, port: int | None) -> bool:
        """A socket's peer is an IP address, so allowed host names are resolved on demand."""
        requested = host.lower(), port
        if self.allows_everything or requested in self._addresses or requested in self._resolved:
            return True
        if names := [name for name, allowed_port in self._addresses if allowed_port == port]:
            self._resolved |= {
                (ip_address, port) for name in names for ip_address in _resolve_host(name)
            }
        return requested in self._resolved

    def covers_path(self, path: str | os.PathLike[str]) -> bool:
        """Whether a file, a program or a Unix socket is allowed, or is in an allowed directory."""
        return self.allows_everything or any(map(Path(path).resolve().is_relative_to, self._paths))


ALLOW_ALL = Allowlist(["*"])
ALLOW_NOTHING = Allowlist()
