"""`shadowflow report`."""

import json
import os
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey

from .._terminal import CommandError, print_error
from ..encryption import NOOP_PREFIX, DecryptionError
from ._causes import Cause, get_masked_paths
from ._console import create_progress, format_title, print_report
from ._events import COMPARISON, DROPPED, Event
from ._html import render_page
from ._keys import decrypt_payload, load_key_file
from ._reader import Batch, describe_input, read_events
from ._routes import get_route
from ._statistics import SectionStatistics, Summary, sort_counts
from ._suggest import classify_paths, print_suggestions

type SectionKey = tuple[str, str, bool]
"""A flow, its milestone, and whether the candidate served."""

_MAX_SECTIONS = 1000
_MAX_PENDING_EVENTS = 100_000  # between two flushes of the duration sketches
_MAX_COUNTER_KEYS = 10_000  # distinct causes, paths or reasons, over all sections


class _LineCounter:
    """Counts lines, and lists the locations of the first five."""

    def __init__(self) -> None:
        self.count = 0
        self.locations: list[str] = []

    def add_line(self, file: str, line_number: int) -> None:
        self.count += 1
        if self.count <= 6:
            self.locations.append("..." if self.count == 6 else f"{file}:{line_number}")


class ReportBuilder:
    def __init__(self, keys: list[RSAPrivateKey], includes_noise: bool, max_pending: int) -> None:
        self._keys, self._includes_noise, self._max_pending = keys, includes_noise, max_pending
        self._sections: dict[SectionKey, SectionStatistics] = defaultdict(SectionStatistics)
        self.unparsed_lines, self.truncated_lines = _LineCounter(), _LineCounter()
        self.decrypted_count = self._format_1_count = self._pending_count = 0
        self.decryption_errors: Counter[str] = Counter()

    def add_batch(self, file: str, batch: Batch) -> None:
        comparisons: defaultdict[SectionKey, list[Event]] = defaultdict(list)
        for line_number, event in batch:
            if event is None:
                self.unparsed_lines.add_line(file, line_number)
            elif event["event"] == COMPARISON:
                get = event.get
                key = event["instance"], get("milestone") or "", get("served") == "candidate"
                comparisons[key].append(event)
                if get("is_truncated"):
                    self.truncated_lines.add_line(file, line_number)
                if event["outcome"] != "match" and (cause := self._get_cause(event)):
                    self._get_section(key).add_cause(cause, get_route(event), file, line_number)
            elif event["event"] == DROPPED:
                key = event["instance"], event.get("milestone") or "", False
                self._get_section(key).drops[event["reason"][:100]] += event["dropped"]
        for key, events in comparisons.items():
            self._get_section(key).add_comparisons(events)
        self._pending_count += len(batch)
        for section in self._sections.values():
            section.prune_counters(max(_MAX_COUNTER_KEYS // len(self._sections), 40))
        if self._pending_count > self._max_pending:
            self._pending_count = 0
            for section in self._sections.values():
                section.flush_durations()

    def _get_section(self, key: SectionKey) -> SectionStatistics:
        if len(self._sections) == _MAX_SECTIONS and key not in self._sections:
            raise CommandError(
                f"the input has more than {_MAX_SECTIONS:,} flows and milestones, so a name "
                "may contain an id; filter with --flow or --milestone"
            )
        return self._sections[key]

    def _get_cause(self, event: Event) -> Cause | None:
        outcome = event["outcome"]
        if outcome == "ignored" or (outcome == "noise" and not self._includes_noise):
            return None
        # Other outcomes have no paths, and decryption takes 1,000 times longer than parsing.
        payload = self._decrypt_event(event) if outcome in ("mismatch", "noise") else None
        return Cause.from_event(event, get_masked_paths(event, payload))

    def _decrypt_event(self, event: Event) -> dict[str, Any] | None:
        token = str(event.get("encrypted_values") or "")
        if not (token and (self._keys or token.startswith(NOOP_PREFIX))):
            return None
        try:
            payload = decrypt_payload(token, self._keys)
        except DecryptionError as error:
            reason = str(error) if len(self.decryption_errors) < 20 else "other causes"
            self.decryption_errors[reason] += 1
            return None
        self.decrypted_count += 1
        self._format_1_count += payload["v"] == 1 and not event.get("paths")
        return payload

    def summarize_sections(self) -> list[tuple[Summary, SectionStatistics]]:
        """A drop has no `served` field, so it is reported in its flow's first section."""
        sections = []
        unreported_drops = {key[:2]: s.drops for key, s in self._sections.items() if not key[2]}
        drop_counts = {key: counter.total() for key, counter in unreported_drops.items()}
        for (flow, milestone, is_served), section in sorted(self._sections.items()):
            summary = section.build_summary()
            if not summary["comparisons"] and (flow, milestone, True) in self._sections:
                continue
            drops = unreported_drops.pop((flow, milestone), Counter())
            header = {
                "flow": flow,
                "milestone": milestone or None,
                "served": "candidate" if is_served else "current",
                "dropped": drops.total(),
                "dropped_by_reason": dict(sort_counts(drops)),
                "dropped_in_flow": drop_counts.get((flow, milestone), 0),
            }
            sections.append((header | summary, section))
        return sections

    def get_read_errors(self) -> list[str]:
        read_errors = [
            f"{count} of the tokens could not be decrypted: {reason}"
            for reason, count in self.decryption_errors.items()
        ]
        for lines, description in (
            (self.unparsed_lines, "shadowflow's lines could not be parsed as one complete event"),
            (self.truncated_lines, "the counted comparisons are truncated, and may lack paths"),
        ):
            if lines.count:
                read_errors.append(f"{lines.count} of {description}: {', '.join(lines.locations)}")
        if self._format_1_count:
            read_errors.append(
                f"{self._format_1_count} of the payloads are in format 1, so all their keys are "
                "masked; `shadowflow decrypt` shows them"
            )
        return read_errors


def _read_logs(options: Namespace) -> ReportBuilder:
    keys = list(map(load_key_file, options.key))
    builder = ReportBuilder(keys, options.suggest, _MAX_PENDING_EVENTS)
    has_size = all(map(os.path.isfile, options.logs))
    total_bytes = sum(map(os.path.getsize, options.logs)) if has_size else 0
    with create_progress() as progress:
        task_id = progress.add_task("Reading", total=total_bytes or None)
        wrap = partial(progress.wrap_file, task_id=task_id) if total_bytes else None
        for file, batch in read_events(options, wrap):
            builder.add_batch(file, batch)
    return builder


def validate_output_path(option: str, path: str | None, inputs: Iterable[str | Path]) -> None:
    if path and os.path.exists(path):
        existing_inputs = filter(os.path.exists, inputs)
        if any(os.path.samefile(path, input_path) for input_path in existing_inputs):
            raise CommandError(f"{option} would overwrite the input {path}")


def run_report(options: Namespace) -> int:
    validate_output_path("--html", options.html, options.logs + options.key)
    output_report(options, _read_logs(options), describe_input(options))
    return 0


def output_report(options: Namespace, builder: ReportBuilder, source: str) -> list[Summary]:
    """Print the report, and write its page. `source` describes the input, for an error message."""
    sections, read_errors = builder.summarize_sections(), builder.get_read_errors()
    summaries = [summary for summary, _ in sections]
    if not any(summary["comparisons"] for summary in summaries):
        drop_count = sum(summary["dropped"] for summary in summaries)
        hints = [f"{drop_count} shadows were dropped"] * bool(drop_count) + read_errors
        message = f"there are no comparisons {source}"
        raise CommandError("; ".join([message, *hints]))
    if options.key and builder.decryption_errors and not builder.decrypted_count:
        raise CommandError(read_errors[0])
    differs = any(item["outcomes"]["mismatch"] or item["outcomes"]["noise"] for item in summaries)
    has_paths = options.key or any(section.unstable_paths for _, section in sections)
    if options.suggest and differs and not has_paths:
        # An empty `ignore` list would wrongly imply that nothing differs.
        raise CommandError("--suggest needs paths, and none is logged as plaintext; give --key")
    if options.html:
        Path(options.html).write_text(render_page(sections, read_errors), encoding="utf-8")
    if options.json:
        for summary, section in sections if options.suggest else ():
            summary |= classify_paths(section.unstable_paths)
        report = {
            "flows": summaries,
            "unparsed_lines": builder.unparsed_lines.count,
            "cut_lines": builder.truncated_lines.count,
            "unopened_tokens": builder.decryption_errors.total(),
        }
        print(json.dumps(report, indent=2))
    elif options.suggest:
        for summary, section in sections:
            print_suggestions(format_title(summary), section.unstable_paths, summary["comparisons"])
    else:
        print_report(summaries, has_key=bool(options.key))
    for message in read_errors:
        print_error(message)
    return summaries
