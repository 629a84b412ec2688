"""`shadowflow decrypt`."""

import json
import re
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .._logs.text_diff import find_first_difference, truncate_text
from .._terminal import CommandError, escape_unprintable, print_error, truncate_lines
from ..encryption import NOOP_PREFIX, DecryptionError
from ._causes import Cause, get_masked_paths
from ._events import PAYLOAD, Event, parse_number
from ._keys import decrypt_payload, load_key_file
from ._reader import describe_input, read_events

type Case = dict[str, Any]
"""A payload with the fields of its log line. It is one line of a case file."""

_EVENT_FIELDS = {"flow": "instance", "milestone": "milestone", "outcome": "outcome"}
_CALL_KEYS = ("args", "kwargs", "request")  # of `inputs`; the other keys have times, which vary
# The maximum characters of one value, and of all of a case's differences.
_DEFAULT_LIMITS, _REPEAT_LIMITS, _FULL_LIMITS = (400, 5000), (80, 350), (10**9, 10**9)
_MAX_CAUSES = 200_000
_JWE_PREFIX = "eyJhbGciOiJSU0EtT0FFUC0yNTY"  # {"alg":"RSA-OAEP-256, unlike most other tokens
_TOKEN = re.compile(rf"(?a){_JWE_PREFIX}[\w-]*(?:\.[\w-]+){{0,4}}|{NOOP_PREFIX}[A-Za-z0-9+/]+=*")
_MAX_BUFFERED_SIZE = 64 * 2**20  # characters; above this, the oldest message is evicted
_MAX_FINISHED_IDS = 100_000  # kept to skip duplicate lines
_MAX_CHUNKS = 10_000
_LINE_OVERHEAD = 500  # the approximate memory of a buffered line, excluding its text


def _parse_bare_tokens(text: str) -> list[Event | None]:
    """Return an event for each token in arbitrary text."""
    return [{"event": None, "encrypted_values": token} for token in _TOKEN.findall(text)]


@dataclass
class Message:
    """An event, and the chunks of its continuation token that have been read.

    Until the comparison line is read, `event` is that of a continuation line.
    """

    file: str
    line_number: int
    event: Event
    chunk_count: int = 0
    chunks: dict[int, str] = field(default_factory=dict)
    size: int = 0

    @property
    def has_comparison(self) -> bool:
        return bool(self.event["event"] != PAYLOAD)

    @property
    def has_all_chunks(self) -> bool:
        return len(self.chunks) == self.chunk_count

    def describe_missing_lines(self) -> str:
        numbers = [str(n) for n in range(1, self.chunk_count + 1) if n not in self.chunks]
        listing = ", ".join(numbers[:20]) + ", ..." * (len(numbers) > 20)
        parts = [f"line{'s' * (len(numbers) > 1)} {listing} of {self.chunk_count}"] * bool(numbers)
        parts += ["its comparison's line"] * (not self.has_comparison)
        return f"payload {self.event['payload_id']} is missing {' and '.join(parts)}"


class MessageAssembler:
    """Groups events by `payload_id`. They may arrive in any order, and more than once."""

    def __init__(self) -> None:
        self.pending: OrderedDict[str, Message] = OrderedDict()
        self._finished_ids: OrderedDict[str, None] = OrderedDict()
        self._buffered_size = 0

    def add_event(self, file: str, line_number: int, event: Event) -> Iterator[Message]:
        """Yield the message that `event` completes, and any that it evicts."""
        payload_id = str(event["payload_id"])[:100]
        if payload_id in self._finished_ids:
            return
        chunk_count = min(max(int(parse_number(event.get("payload_lines"))), 1), _MAX_CHUNKS)
        new_message = Message(file, line_number, event, chunk_count)
        message = self.pending.setdefault(payload_id, new_message)
        size = _LINE_OVERHEAD
        if event["event"] != PAYLOAD:
            message.file, message.line_number, message.event = file, line_number, event
            size += len(repr(event))
        elif type(chunk := event.get("payload_text")) is str and not event.get("is_truncated"):
            number = event["payload_line"]
            is_longest = len(chunk) > len(message.chunks.get(number, ""))  # a copy may be truncated
            if 1 <= number <= message.chunk_count and is_longest:
                message.chunks[number] = chunk
                size += len(chunk)
        message.size += size
        self._buffered_size += size
        if message.has_comparison and message.has_all_chunks:
            yield self._pop_message(payload_id)
        while self._buffered_size > _MAX_BUFFERED_SIZE:
            yield self._pop_message(next(iter(self.pending)))

    def _pop_message(self, payload_id: str) -> Message:
        self._finished_ids[payload_id] = None
        if len(self._finished_ids) > _MAX_FINISHED_IDS:
            self._finished_ids.popitem(last=False)
        message = self.pending.pop(payload_id)
        self._buffered_size -= message.size
        return message


def _format_differences(case: Case, width: int, is_repeat: bool) -> Iterator[str]:
    for difference in case["differences"]:
        yield f"  {difference['path']}  {difference['kind']}"
        if diff := difference.get("diff"):
            rows = str(diff).split("\n")
            yield from (f"    {row}" for row in rows if not is_repeat or row.startswith(("-", "+")))
            continue
        values = {side: str(difference.get(side) or "") for side in ("current", "candidate")}
        offset = find_first_difference(*values.values())
        for side, value in values.items():
            yield f"    {side + ':':<11}{truncate_text(value, width, offset) or '(absent)'}"
    if error := case.get("error"):
        text = error.get("traceback") or f"{error.get('type')}: {error.get('message')}"
        lines = str(text).splitlines()[-1 if is_repeat else -(width // 10) :]
        yield from (f"  {truncate_text(line, max(width, 200))}" for line in lines)
    for record in () if is_repeat else case.get("logs", ()):
        yield from (
            f"  log: {truncate_text(row, max(width, 200))}" for row in str(record).splitlines()
        )


def _print_case(case: Case, limits: tuple[int, int]) -> None:
    (width, max_length), is_repeat = limits, limits is _REPEAT_LIMITS
    labels = [case[name] for name in ("timestamp", *_EVENT_FIELDS) if case[name]]
    labels += ["served by the candidate"] * ("served" in case)
    lines = ["  ".join(map(str, [f"{case['file']}:{case['line']}", *labels]))]
    lines += [
        f"  {name}: {truncate_text(str(case[name]), max(width, 200))}"
        for name in ("route", "url")
        if case.get(name)
    ]
    lines += truncate_lines(list(_format_differences(case, width, is_repeat)), max_length)
    if "inputs" in case:
        inputs = json.dumps(case["inputs"], ensure_ascii=False)
        lines.append(f"  inputs: {truncate_text(inputs, 2 * width)}")
    if case.get("truncated") and not is_repeat:
        lines.append("  (truncated to fit the log)")
    print("\n".join(map(escape_unprintable, lines)), end="\n\n")


class _CasePrinter:
    def __init__(self, options: Namespace) -> None:
        self._options, self._keys = options, list(map(load_key_file, options.key))
        self._cause_hashes: set[int] = set()
        self.case_count = self.error_count = self.repeat_count = 0

    def print_message(self, message: Message) -> None:
        """Print the continuation token, or fall back to the comparison line's inline token."""
        inline_token = message.event.get("encrypted_values")
        reason = "the payload's continuation lines are damaged"
        if not (message.has_all_chunks and message.has_comparison):
            self._report_error(message, reason := message.describe_missing_lines())
        elif not (inline_token or message.chunks):
            self._report_error(message, "the line is truncated before the end of its token")
        chunks = sorted(message.chunks.items()) if message.has_all_chunks else []
        token = "".join(chunk for _, chunk in chunks)
        payload = self._decrypt_token(message, token) if token else None
        if not payload and inline_token:
            payload = self._decrypt_token(message, str(inline_token), is_retry=bool(token))
            inputs = payload and message.chunk_count and payload.get("inputs")
            if payload and type(inputs) is dict and "omitted" in inputs:
                payload["inputs"] = {"omitted": reason}
        if payload:
            self._print_payload(message, payload)

    def _report_error(self, message: Message, reason: str) -> None:
        print_error(f"{message.file}, line {message.line_number}: {reason}")
        self.error_count += 1

    def _decrypt_token(self, message: Message, token: str, is_retry: bool = False) -> Case | None:
        try:
            return decrypt_payload(token, self._keys)
        except DecryptionError as error:
            fingerprint = str(error.key_fingerprint or message.event.get("key_fingerprint") or "")
            suffix = "" if fingerprint in str(error) else f" (key {fingerprint})"
            if not is_retry:
                self._report_error(message, f"{error}{suffix}")
            return None

    def _print_payload(self, message: Message, payload: dict[str, Any]) -> None:
        event, options = message.event, self._options
        case = payload | {key: event.get(name) or None for key, name in _EVENT_FIELDS.items()}
        case |= {"served": "candidate"} if event.get("served") == "candidate" else {}
        case |= {"route": event["route"]} if event.get("route") else {}
        case.update(timestamp=event.get("timestamp"), file=message.file, line=message.line_number)
        is_repeat = (options.unique or not options.json) and not self._add_cause(event, case)
        self.case_count += 1
        self.repeat_count += is_repeat
        if is_repeat and options.unique:
            return
        if options.json:
            print(json.dumps(case))
        else:
            limits = _REPEAT_LIMITS if is_repeat else _DEFAULT_LIMITS
            _print_case(case, _FULL_LIMITS if options.full else limits)

    def _add_cause(self, event: Event, case: Case) -> bool:
        """Record the cause of `case`, and return whether it is new.

        With `--unique`, a case is also new if its arguments or its request are.
        """
        # Format 1 has no masked paths. A cause is never printed here, so unmasked ones are safe.
        paths = [entry["path"] for entry in case["differences"]]
        cause = Cause.from_event(event, get_masked_paths(event, case) if case["v"] > 1 else paths)
        error_type = str(case.get("error", {}).get("type"))
        inputs = case.get("inputs") if self._options.unique else None
        call = [inputs.get(key) for key in _CALL_KEYS] if type(inputs) is dict else None
        labels = case["flow"], case["milestone"], case.get("served")
        cause_hash = hash((cause, labels, error_type, json.dumps(call)))
        is_new = cause_hash not in self._cause_hashes
        if len(self._cause_hashes) < _MAX_CAUSES:
            self._cause_hashes.add(cause_hash)
        return is_new


def run_decrypt(options: Namespace) -> int:
    printer, assembler = _CasePrinter(options), MessageAssembler()
    for file, batch in read_events(options, fallback=_parse_bare_tokens):
        for line_number, event in batch:
            if event and event.get("payload_id"):
                for message in assembler.add_event(file, line_number, event):
                    printer.print_message(message)
            elif event and event.get("encrypted_values") is not None and event["event"] != PAYLOAD:
                printer.print_message(Message(file, line_number, event))
        print(end="", flush=True)
    for message in assembler.pending.values():
        printer.print_message(message)
    if not (printer.case_count or printer.error_count):
        raise CommandError(f"there are no encrypted values {describe_input(options)}")
    if printer.repeat_count and not (options.json or options.full):
        note = "omitted" if options.unique else "truncated; --unique omits them, --full shows all"
        print(f"Repeats of an earlier cause: {printer.repeat_count:,}, {note}.")
    return 2 if printer.error_count else 0
