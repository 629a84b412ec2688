"""Reads the output of `shadowflow decrypt --json` as cases. No code that a file names is run."""

import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from .._comparison import Outcome
from .._context import use_state
from .._recording.nondeterminism import SequenceKey
from .._recording.recorder import Recorder
from .._terminal import escape_unprintable
from .._validation import validate_list
from .._values.serialize.codec import Deserializer, deserialize_value
from ..integrations.web.call_state import StoredValues
from .cases import deserialize_draws, deserialize_recording
from .corpus_files import read_corpus
lazy from ..integrations.flask.replay import push_request_context

_SEPARATE_KEYS = ("recording", "draws", "result", "values")


class Case:
    """The arguments of one call, for a function that takes more or fewer than one."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Case) and (self.args, self.kwargs) == (other.args, other.kwargs)

    def __repr__(self) -> str:
        named = [f"{name}={value!r}" for name, value in self.kwargs.items()]
        return f"Case({', '.join([*map(repr, self.args), *named])})"


class LoggedCase(Case):
    """A call from production that also has its recording, its request, or rows to attach."""

    recording: Recorder | None = None  # without one, every read is really made
    request: dict[str, Any] | None = None
    rows: Sequence[Any] = ()
    app: Any = None
    route: str | None = None
    result: Mapping[str, Any] = frozendict()  # empty if none is stored
    draws: Mapping[SequenceKey, list[Any]] = frozendict()
    values: StoredValues | None = None

    @contextmanager
    def push_context(self, *, is_request: bool) -> Iterator[None]:
        """Push the Flask application's contexts, unless the call was a whole request."""
        app = None if is_request else self.app
        if app and self.request:
            context: Any = push_request_context(app, self.request)
        else:
            context = app.app_context() if app and hasattr(app, "app_context") else nullcontext()
        with context, nullcontext() if self.values is None else use_state(self.values):
            if database := getattr(app, "extensions", {}).get("sqlalchemy"):
                database.session.add_all(self.rows)  # so that they can lazy-load
            yield


def load_cases(
    path: str | PathLike[str],
    *,
    keys: Iterable[Any] = (),
    types: Iterable[type] = (),
    app: Any = None,
    flow: str | None = None,
    strict: bool = True,
) -> list[Case]:
    """Read a corpus directory, or the calls that `shadowflow decrypt --json` wrote, as cases.

    Args:
        keys: For a corpus, the private keys or their paths.
        types: The classes that may be rebuilt, besides the application's models.
        app: The Flask application, for calls that were made in one of its requests.
        flow: Keeps the records of that flow only.
        strict: A record that cannot be rebuilt exactly is a ValueError; if False, a warning.
    """
    listed_types = Deserializer(validate_list("types", types, "a list of classes")).types
    cases, problems = [], list[str]()
    if Path(path).is_dir():
        key_list = validate_list("keys", keys, "a list of private keys or their paths")
        report_damage = partial(warnings.warn, skip_file_prefixes=(str(Path(__file__).parent),))
        records: Iterable[tuple[int, Any]] = enumerate(
            read_corpus(Path(path), key_list, report_damage), 1
        )
        unit = "case"
    else:
        records, unit = _read_lines(path, problems), "line"
    for number, record in records:
        try:
            if _is_selected(record, flow):
                cases.append(read_case(record, listed_types, app))
        except ValueError as error:
            problems.append(f"{unit} {number}: {error}")
        except Exception as error:
            problems.append(f"{unit} {number}: a damaged case ({type(error).__name__})")
    causes = "\n  ".join(map(escape_unprintable, problems or ["it holds no arguments"]))
    if not cases or (problems and strict):
        raise ValueError(f"cannot load the cases in {path}:\n  {causes}")
    if problems:
        warnings.warn(f"left out of the cases in {path}:\n  {causes}", stacklevel=2)
    return cases


def _read_lines(path: str | PathLike[str], problems: list[str]) -> Iterator[tuple[int, Any]]:
    with open(path, encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line) if line.strip() else None
            except ValueError, RecursionError:
                problems.append(f"line {number}: not a line of `shadowflow decrypt --json`")
            else:
                if record is not None:
                    yield number, record


def _is_selected(record: dict[str, Any], flow: str | None) -> bool:
    diverged = record.get("outcome") not in (Outcome.IGNORED, Outcome.NOISE)
    return diverged and (flow is None or record.get("flow") in (flow, None))


def read_case(record: dict[str, Any], types: tuple[type, ...], app: Any) -> Case:
    inputs = record.get("inputs")
    if inputs is None:
        raise ValueError("no arguments were logged; the flow needs capture_inputs=True")
    if "omitted" in inputs:
        raise ValueError(inputs["omitted"])
    deserializer = Deserializer(types)
    call = deserialize_value(
        {k: v for k, v in inputs.items() if k not in _SEPARATE_KEYS}, deserializer
    )
    if type(call["args"]) is not list:
        raise TypeError
    request = call.get("request") if app else None
    if not (request or deserializer.rows or "recording" in inputs):
        return Case(*call["args"], **call["kwargs"])
    case = LoggedCase(*call["args"], **call["kwargs"])
    case.request, case.rows, case.app = request, deserializer.rows, app
    case.route, case.result = record.get("route"), dict(inputs.get("result", {}))
    case.draws = deserialize_draws(inputs.get("draws", []))
    if "recording" in inputs:
        case.recording = deserialize_recording(inputs["recording"], types)
    if "values" in inputs:
        values = deserialize_value(inputs["values"], Deserializer(types, is_recording=True))
        case.values = StoredValues(values)
    return case
