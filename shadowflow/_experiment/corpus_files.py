"""Writes and reads the files of a corpus.

A file has one writer process. Its header line holds a random data key, which the flow's service
encrypts. Each other line is one record, compressed and encrypted independently of the rest.
"""

import base64
import json
import os
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any, BinaryIO, NamedTuple

lazy from cryptography.exceptions import InvalidTag  # cryptography is slow to import
lazy from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
lazy from cryptography.hazmat.primitives.ciphers.aead import AESGCM

lazy from ..encryption import (
    NOOP_PREFIX,
    EncryptionService,
    MissingKeyError,
    Pem,
    decrypt,
    load_private_key,
)

CORPUS_FORMAT = 3
MAX_CASES_PER_SIGNATURE = 20
MAX_RECORD_BYTES = 32 * 2**20  # of JSON, before compression
_MAX_LINE_BYTES = 2 * MAX_RECORD_BYTES
_MAX_FILE_BYTES = 8 * 2**20
_MAX_SIGNATURES = 100_000
_NONCE_BYTES = 12
_SUFFIX = ".corpus"
_HEADER_PREFIX = b"shadowflow corpus "

type Record = dict[str, Any]
type Key = RSAPrivateKey | Pem | Callable[[str], str]
"""A private key, or the function that decrypts a token of a custom service."""
type ProblemReporter = Callable[[str], None]


class CorpusError(ValueError):
    """A corpus cannot be read."""


@dataclass
class _ProcessState:
    lock: threading.Lock = field(default_factory=threading.Lock)
    signature_counts: Counter[int] = field(default_factory=Counter)
    path: Path | None = None
    data_key: bytes = b""
    file_bytes: int = 0
    quota_bytes: int = 0  # what may be written before the directory is measured again
    quota_deadline: float = 0.0


class CorpusWriter:
    """Appends records to a directory. It is thread-safe, and a forked child uses its own file."""

    def __init__(self, directory: Path, encryption: EncryptionService, max_bytes: int) -> None:
        self.directory = Path(directory).absolute()
        self._encryption, self._max_bytes = encryption, max_bytes
        self._states: dict[int, _ProcessState] = {}  # by pid
        self._reservation = threading.local()

    def accepts(self, signature: str) -> bool:
        """Reserve a case of `signature`. If this thread's next `write` fails, it is released."""
        state, signature_hash = self._get_state(), hash(signature)
        with state.lock:
            counts = state.signature_counts
            if counts[signature_hash] >= MAX_CASES_PER_SIGNATURE:
                return False
            if signature_hash in counts or len(counts) < _MAX_SIGNATURES:
                counts[signature_hash] += 1
        self._reservation.signature_hash = signature_hash
        return True

    def write(self, record: Record) -> bool:
        """Return False if the write fails, or would exceed `max_bytes` or `MAX_RECORD_BYTES`."""
        state = self._get_state()
        signature_hash = vars(self._reservation).pop("signature_hash", None)
        with state.lock:
            with suppress(Exception):  # a custom service may raise anything
                data = json.dumps(record, separators=(",", ":")).encode()
                if len(data) <= MAX_RECORD_BYTES and self._append(state, zlib.compress(data)):
                    return True
            if signature_hash in state.signature_counts:
                state.signature_counts[signature_hash] -= 1
        return False

    def _get_state(self) -> _ProcessState:
        pid = os.getpid()
        return self._states.get(pid) or self._states.setdefault(pid, _ProcessState())

    def _append(self, state: _ProcessState, compressed: bytes) -> bool:
        path, data_key, file_bytes, header = state.path, state.data_key, state.file_bytes, b""
        # The size is unexpected after a partial write, or if the file was moved or truncated.
        if not path or file_bytes > _MAX_FILE_BYTES or _get_file_size(path) != file_bytes:
            path = self.directory / f"{os.urandom(12).hex()}{_SUFFIX}"
            data_key, file_bytes = os.urandom(32), 0
            header = self._create_header(data_key)
        nonce = os.urandom(_NONCE_BYTES)
        line = base64.b64encode(nonce + AESGCM(data_key).encrypt(nonce, compressed, None))
        data = header + line + b"\n"
        if not self._consume_quota(state, len(data)):
            return False
        if header:
            self.directory.mkdir(parents=True, exist_ok=True)
        try:
            with open(path, "xb" if header else "r+b") as file:
                file.seek(file_bytes)
                file.write(data)
        except OSError:
            if not _get_file_size(path):
                path.unlink(missing_ok=True)
            return False
        state.path, state.data_key, state.file_bytes = path, data_key, file_bytes + len(data)
        return True

    def _create_header(self, data_key: bytes) -> bytes:
        token = self._encryption.encrypt(json.dumps({"v": CORPUS_FORMAT, "key": data_key.hex()}))
        if not isinstance(token, str):
            raise TypeError("encrypt must return a str")
        return _HEADER_PREFIX + json.dumps(token).encode() + b"\n"

    def _consume_quota(self, state: _ProcessState, byte_count: int) -> bool:
        if byte_count > state.quota_bytes or monotonic() > state.quota_deadline:
            free_bytes = self._max_bytes - sum(map(_get_file_size, _find_files(self.directory)))
            if byte_count > free_bytes:
                state.quota_bytes = 0
                return False
            # Other processes share `free_bytes`, so each takes a small part of it at a time.
            state.quota_bytes, state.quota_deadline = free_bytes // 256, monotonic() + 1
        state.quota_bytes -= byte_count
        return True


def _find_files(directory: Path) -> Iterator[Path]:
    return filter(Path.is_file, directory.rglob(f"*{_SUFFIX}"))


def _get_file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


class EncryptedRecord(NamedTuple):
    file: str
    line_number: int
    data_key: bytes
    line: bytes

    @property
    def location(self) -> str:
        return f"{self.file}, line {self.line_number}"

    def decode(self, report_problem: ProblemReporter) -> Record | None:
        """Return None for a damaged line. Raise `CorpusError` above `MAX_RECORD_BYTES`."""
        try:
            data = base64.b64decode(self.line)
            plaintext = AESGCM(self.data_key).decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], b"")
            text = zlib.decompressobj().decompress(plaintext, MAX_RECORD_BYTES + 1)
            if len(text) <= MAX_RECORD_BYTES:
                return {**json.loads(text)}
        except ValueError, TypeError, RecursionError, InvalidTag, zlib.error:
            damage = "damaged" if self.line.endswith(b"\n") else "truncated"
            report_problem(f"{self.location}: skipped a case that is {damage}")
            return None
        raise CorpusError(
            f"{self.location}: a case expands past the limit of {MAX_RECORD_BYTES >> 20} MiB"
        )


def read_corpus(
    directory: Path, keys: Sequence[Key], report_problem: ProblemReporter
) -> Iterator[Record]:
    """Yield each record under `directory`, and call `report_problem` for each that is lost.

    Raises `CorpusError` if there is no corpus file, a file's key is not in `keys`, or a record
    exceeds `MAX_RECORD_BYTES`.
    """
    for encrypted_record in scan_corpus(directory, keys, report_problem):
        if (record := encrypted_record.decode(report_problem)) is not None:
            yield record


def scan_corpus(
    directory: Path, keys: Sequence[Key], report_problem: ProblemReporter
) -> Iterator[EncryptedRecord]:
    """Like `read_corpus`, but decrypt only the headers."""
    if not os.path.isdir(directory):
        raise CorpusError(f"{directory} is not a directory")
    if not (paths := sorted(_find_files(Path(directory)))):
        raise CorpusError(f"{directory} is empty: it has no *{_SUFFIX} files, and so no cases")
    keys = [key if callable(key) else load_private_key(key) for key in keys]
    for path in paths:
        with open(path, "rb") as file:
            lines = _read_lines(file)
            if not (data_key := _read_header(path, next(lines, b""), keys)):
                report_problem(f"{path}: skipped a file whose header is truncated or unreadable")
                continue
            line_number = 1
            for line_number, line in enumerate(lines, 2):
                if not line.isspace():
                    yield EncryptedRecord(str(path), line_number, data_key, line)
            if line_number == 1:
                report_problem(f"{path}: the file is truncated after its header")


def _read_lines(file: BinaryIO) -> Iterator[bytes]:
    while line := file.readline(_MAX_LINE_BYTES + 1):
        if len(line) > _MAX_LINE_BYTES:
            raise CorpusError(
                f"{file.name}: a line is past the limit of {_MAX_LINE_BYTES >> 20} MiB"
            )
        yield line


def _decrypt_token(token: str, keys: Sequence[Key]) -> str | bytes:
    if token.startswith(NOOP_PREFIX):
        return base64.b64decode(token)
    if decrypt_function := next((key for key in keys if callable(key)), None):
        return decrypt_function(token)
    return decrypt(token, *[key for key in keys if not callable(key)])


def _read_header(path: Path, line: bytes, keys: Sequence[Key]) -> bytes | None:
    """Return the data key, or None if the header is damaged."""
    try:
        header = json.loads(_decrypt_token(json.loads(line.removeprefix(_HEADER_PREFIX)), keys))
        if header["v"] == CORPUS_FORMAT:
            return bytes.fromhex(header["key"])
    except MissingKeyError as error:
        raise CorpusError(f"cannot decrypt {path}: {error}") from None
    except ValueError, TypeError, KeyError, AttributeError, RecursionError:
        return None
    raise CorpusError(f"{path}: corpus format {header['v']} needs a newer shadowflow")
