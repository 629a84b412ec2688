"""`report --suggest`: derives `ignore` patterns from a log of a function compared with itself."""

import json
from collections import Counter

from .._terminal import escape_unprintable, print_error
from .._values.patterns import parse_pattern
from ._statistics import sort_counts

# Keys that usually contain an entire result or write.
_ENVELOPE_KEYS = frozenset(
    {"body", "content", "data", "html", "json", "payload", "response", "text", "value", "output"}
    | {"result", "results", "items", "rows", "records", "columns", "children", "__class__"}
    | {"values", "where", "args", "kwargs", "command"}
)
_NAMED_CHANNELS = ("sql", "calls")  # their next step is a table or a function, not a field


def is_narrow_path(path: str) -> bool:
    """Whether part of the result, or of the write, is still compared if `path` is ignored."""
    try:
        segments = parse_pattern("ignore", path).segments
    except ValueError:
        return False
    steps = [segment.step for segment in segments]
    if path.startswith("@"):
        steps = steps[2:] if steps and steps[0] in (*_NAMED_CHANNELS, None) else steps[1:]
    field_count = sum(type(step) is str and step.lower() not in _ENVELOPE_KEYS for step in steps)
    if any(segment.is_recursive for segment in segments) or not field_count:
        return False
    # `$.orders[*]` matches all of a top-level field; `$.meta.timings[*]` only a nested one.
    return type(steps[-1]) is str or field_count > 1


def classify_paths(path_counts: Counter[str]) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {"ignore": [], "too_wide": []}
    for path, _ in sort_counts(path_counts):
        classes["ignore" if is_narrow_path(path) else "too_wide"].append(path)
    return classes


def print_suggestions(title: str, path_counts: Counter[str], comparison_count: int) -> None:
    """Print an `ignore` argument as Python source. Paths that are too wide go to stderr."""
    lines = []
    for path, count in sort_counts(path_counts):
        frequency = f"{count:,} of {comparison_count:,}"
        if is_narrow_path(path):
            literal = json.dumps(path) if path.isascii() and '"' not in path else repr(path)
            lines.append(f"    {literal},  # {frequency}")
        else:
            print_error(
                f"{title}: {path} differs in {frequency}, but is too wide to ignore; "
                "try normalize, unordered, keyed or recheck"
            )
    print(escape_unprintable(f"# {title}"))
    print("\n".join(["ignore=[", *lines, "]"]) if lines else "ignore=[]")
