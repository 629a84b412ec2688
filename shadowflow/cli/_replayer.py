"""Replays corpus records against the code that the command line names, and returns log events."""

import inspect
import json
import os
import pkgutil
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from .._application import application_packages
from .._comparison import COMPONENT
from .._experiment.case_files import LoggedCase, read_case
from .._experiment.corpus_files import EncryptedRecord, Record
from .._flow import ShadowFlow
from .._terminal import CommandError
from .._values.serialize.codec import UnsupportedValueError
from ..encryption import PublicKeyEncryptionService
from ..integrations.loader import loader
from ..testing import replay_cases
from ..wsgi import is_request_call
from ._events import COMPARISON, Event

# A record is untrusted, so it must not set another option of `ShadowFlow`, such as `allow`.
_DATA_RULES = frozenset(
    {"ignore", "unordered", "keyed", "rel_tol", "abs_tol"}
    | {"compare_classes", "compare_errors", "compare_iterators"}
)


class BatchResult(NamedTuple):
    file: str
    case_count: int
    events: list[tuple[int, Event | None]]  # with the line number of the case
    problems: list[str]


class _EventCollector:
    """A flow's logger, which keeps the events in memory."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    def info(self, event: str, **fields: Any) -> None:
        self.events.append({**fields, "event": event})

    debug = warning = error = info


def _import_object(option: str, name: str, expected: str, is_valid: Callable[[Any], bool]) -> Any:
    application_packages.add(name.partition(":")[0].partition(".")[0])
    try:
        value = pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        raise CommandError(f"{option} {name}: {type(error).__name__}: {error}") from None
    if not is_valid(value):
        raise CommandError(f"{option} {name}: expected {expected}, got {type(value).__name__}")
    return value


class CaseReplayer:
    """Imports the objects that `options` names. `public_key` encrypts the values for `--log`."""

    def __init__(self, options: Namespace, public_key: bytes | None) -> None:
        self._options, self._collector = options, _EventCollector()
        self._encryption = PublicKeyEncryptionService(public_key) if public_key else None
        self._get_flow = lru_cache(maxsize=100)(self._create_flow)
        sys.path.insert(0, os.getcwd())
        loader.install_all()
        self._app = options.app and _import_object(
            "--app", options.app, "a WSGI application", callable
        )
        self._function = options.function and _import_object(
            "--function", options.function, "a function", callable
        )
        self._rules_flow = options.rules and _import_object(
            "--rules", options.rules, "a ShadowFlow", lambda value: isinstance(value, ShadowFlow)
        )
        self._types = tuple(
            _import_object("--type", name, "a class", inspect.isclass) for name in options.type
        )

    def replay_batch(self, batch: Sequence[EncryptedRecord]) -> BatchResult:
        """Every record of `batch` must be from one file."""
        result = BatchResult(batch[0].file, len(batch), [], [])
        for encrypted_record in batch:
            record = encrypted_record.decode(result.problems.append)
            if record is not None and self._is_selected(record):
                events = self._replay_record(record, encrypted_record.location)
                result.events.extend((encrypted_record.line_number, event) for event in events)
        return result

    def _is_selected(self, record: Record) -> bool:
        filters = {"flow": self._options.flow, "milestone": self._options.milestone}
        return all(expected in (None, record.get(name)) for name, expected in filters.items())

    def _replay_record(self, record: Record, location: str) -> list[Event]:
        name, milestone = record.get("flow"), record.get("milestone")
        try:
            flow = self._get_flow(json.dumps([name, milestone, record.get("rules", {})]))
        except (TypeError, ValueError) as error:
            raise CommandError(f"{location}: invalid flow or rules: {error}") from None
        if record.get("has_normalize") and not self._rules_flow:
            raise CommandError(f"{location}: the flow has `normalize`; give --rules MODULE:FLOW")
        events = self._collector.events = []
        timestamp, reason = None, "the replay ended without a comparison"
        try:
            case: Any = read_case(record, self._types, self._app)
            timestamp = datetime.fromtimestamp(case.recording.span.start, UTC).isoformat()
            function = self._select_function(case, location)
            replay_cases(flow, function, [case], live_reads=self._options.live_reads)
        except (CommandError, ImportError) as error:  # an integration or the extra is missing
            raise CommandError(str(error)) from None
        except UnsupportedValueError as error:
            reason = f"cannot rebuild the case (see --type): {error}"
        except Exception as error:  # its message may have content
            reason = f"the case is damaged, or does not fit --app ({type(error).__name__})"
        if not any(event["event"] == COMPARISON for event in events):
            fields = {"component": COMPONENT, "instance": name, "milestone": milestone}
            fields |= {"route": record.get("route"), "outcome": "uncomparable", "reason": reason}
            self._collector.info(COMPARISON, **fields, diverged=True)
        return [event | {"timestamp": timestamp} for event in events]

    def _select_function(self, case: LoggedCase, location: str) -> Any:
        is_request = is_request_call(case.args)
        if function := self._app if is_request else self._function:
            return function
        kind, option = ("request", "--app") if is_request else ("function call", "--function")
        raise CommandError(
            f"{location}: the case is a {kind}; give {option}, or select other cases with --flow"
        )

    def _create_flow(self, description_json: str) -> ShadowFlow:
        name, milestone, rules = json.loads(description_json)
        if unknown_rules := set(rules) - _DATA_RULES:
            raise ValueError(f"unknown rule {min(unknown_rules)!r}")
        flow = ShadowFlow(name, 0, milestone=milestone, **rules)
        options = self._rules_flow._options if self._rules_flow else flow._options
        logger = replace(
            options.logger,
            flow=name,
            milestone=milestone,
            logger=self._collector,
            encryption=self._encryption,
            plaintext_paths=True,
        )
        flow._options = replace(options, logger=logger, hooks=(), capture_inputs=False, corpus=None)
        return flow
