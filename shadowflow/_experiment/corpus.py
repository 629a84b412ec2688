"""Selects the sampled calls that a flow stores in its corpus, and builds their records."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from .._recording.channel import Interaction
from .._recording.recorder import Recorder
from .._validation import require_type, validate_integer
from .._values.tree import Tree
from .cases import CaseWriter
from .corpus_files import CORPUS_FORMAT, CorpusWriter
from .observation import Observation

MAX_CASE_BYTES = 16 * 2**20
_RESULT_NOT_STORED = "the result is too large, or holds a value that cannot be stored"
_WRITE_FAILED = "the directory is not writable, is full, or has reached corpus_max_bytes"


@dataclass(frozen=True, repr=False)
class Corpus:
    """`header` has the fields that all of a flow's records share."""

    writer: CorpusWriter
    header: Mapping[str, Any]

    def accepts(self, name: str, served: Observation, recorder: Recorder, has_route: bool) -> bool:
        """`name` is the call's route, or else its function's name."""
        tree: Tree = served.snapshot.get_tree() if has_route and served.snapshot else None
        status = tree.get("status") if type(tree) is dict else None
        operations = list(map(_describe_operation, recorder.interactions))
        status = status if type(status) is int else None
        return self.writer.accepts(repr((name, status, served.exception_type, operations)))

    def add_case(self, case: CaseWriter, route: str | None) -> str | None:
        """Return why the case was not stored, or None if it was."""
        inputs = case.build_inputs(MAX_CASE_BYTES, has_secrets=True)
        if "result" not in inputs:
            return inputs.get("omitted", _RESULT_NOT_STORED)  # type: ignore[no-any-return]
        record = {"format": CORPUS_FORMAT, **self.header, "route": route, "inputs": inputs}
        return None if self.writer.write(record) else _WRITE_FAILED


def create_corpus(directory: Any, max_bytes: int, encryption: Any, header: Any) -> Corpus | None:
    validate_integer("corpus_max_bytes", max_bytes, 1)
    if directory is None:
        return None
    require_type(isinstance(directory, str | PathLike), "corpus", "a directory's path", directory)
    if encryption is None:
        raise ValueError("corpus needs encryption: cases are never stored unencrypted")
    data = json.loads(json.dumps(header, default=_convert_rule))
    return Corpus(CorpusWriter(Path(directory), encryption, max_bytes), data)


def _convert_rule(value: Any) -> object:
    return dict(value) if isinstance(value, Mapping) else float(value)


def _describe_operation(interaction: Interaction) -> object:
    request = interaction.request
    fields = request if type(request) is dict else {}
    operation = fields.get("sql") or fields.get("method") or fields.get("command")
    return interaction.channel.name, operation, interaction.error is not None
