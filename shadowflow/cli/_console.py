"""Prints the report to a terminal. The HTML template uses the same `format_` functions."""

from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from .._comparison import WarningName
from .._terminal import escape_unprintable
from ._statistics import Summary

_SIDES = "current", "candidate"
NO_PATHS_HINT = "No path is logged as plaintext; if the flow encrypts, give --key."
WARNING_DESCRIPTIONS = {
    WarningName.LOCK_REMOVED: "current takes a lock that the candidate does not",
    WarningName.TRANSACTION_REMOVED: "writes that were in one transaction no longer are",
    WarningName.EFFECT_BEFORE_COMMIT: "a mail, task or request now precedes the commit",
    WarningName.STATEMENTS_DIFFER: "different statements changed the same rows",
}


def format_percent(fraction: float) -> str:
    # A rare divergence must not be rounded to 0.00%.
    return f"{fraction:.2%}" if fraction == 0 or fraction >= 0.0001 else f"{fraction * 100:.2g}%"


def format_milliseconds(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f} ms" if value >= 100 else f"{value:.3g} ms"


def format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "none"


def format_title(flow: Summary) -> str:
    milestone = f" ({flow['milestone']})" if flow["milestone"] else ""
    return f"{flow['flow']}{milestone}{', served by the candidate' * (flow['served'] != 'current')}"


def format_interval(flow: Summary) -> str:
    return " to ".join(map(format_percent, flow["diff_rate_interval"]))


def format_rate_details(flow: Summary) -> str:
    """Include the dropped calls: the rate excludes them, so they may bias it."""
    drops = f"; {flow['dropped_in_flow']:,} more dropped" * bool(flow["dropped_in_flow"])
    interval = format_interval(flow)
    return f"{flow['diverged']:,} of {flow['judged']:,}; 95% interval {interval}{drops}"


def format_cause_paths(cause: Summary) -> list[str]:
    paths: list[str] = cause["paths"]
    if len(paths) > 8:
        return [*paths[:8], f"and {len(paths) - 8} more"]
    return [*paths, "and others that vary"] if cause["other_paths"] else paths


def format_cause_error(cause: Summary) -> str:
    error = " at ".join(filter(None, (cause["error_type"], cause["error_location"])))
    return ": ".join(filter(None, (error, cause["reason"])))


def format_routes(routes: list[Summary]) -> list[str]:
    """List the routes of a cause or a warning."""
    lines = [f"{entry['route']} ({entry['count']:,})" for entry in routes[:3]]
    return lines + ["and other routes"] * (len(routes) > 3)


def format_call_count(counts: Summary | None) -> str:
    return f"{counts['mean']:,.1f} (max {counts['max']:,})" if counts else "-"


def format_calls(flow: Summary) -> str:
    current, candidate = (format_call_count(flow[f"{side}_calls"]) for side in _SIDES)
    increase = f"; the candidate made more in {flow['more_calls']:,}" * bool(flow["more_calls"])
    return f"current {current}, candidate {candidate} per comparison{increase}"


def format_route_rows(flow: Summary, max_routes: int) -> Iterator[list[str]]:
    yield ["route", "comparisons", "diverged", "current calls", "candidate calls"]
    for route in flow["routes"][:max_routes]:
        counts = [f"{route[name]:,}" for name in ("comparisons", "diverged")]
        calls = [format_call_count(route[f"{side}_calls"]) for side in _SIDES]
        yield [route["route"], *counts, *calls]
    if other_count := len(flow["routes"][max_routes:]):
        yield [f"and {other_count:,} more", "", "", "", ""]


def format_overview_rows(flows: list[Summary]) -> Iterator[list[str]]:
    """Yield a header row, and a row for each section, to compare several candidates."""
    rate_columns = ["diff rate", "95% interval"]
    yield ["flow", "comparisons", *rate_columns, "dropped", "current p50", "candidate p50"]
    for flow in flows:
        yield [
            format_title(flow),
            f"{flow['comparisons']:,}",
            format_percent(flow["diff_rate"]) if flow["judged"] else "-",
            format_interval(flow) if flow["judged"] else "-",
            f"{flow['dropped_in_flow']:,}",
            format_milliseconds(flow["current_ms"]["p50"]),
            format_milliseconds(flow["candidate_ms"]["p50"]),
        ]


def _format_duration_rows(flow: Summary) -> Iterator[list[str]]:
    yield ["time", "p50", "p95", "p99"]
    for side in _SIDES:
        yield [side, *map(format_milliseconds, flow[f"{side}_ms"].values())]


def _format_cause_rows(flow: Summary) -> Iterator[list[str]]:
    yield ["count", "outcome", "cause", "example"]
    causes = flow["causes"][:10]
    for cause in causes:
        lines = [*format_cause_paths(cause), *filter(None, [format_cause_error(cause)])]
        first, *rest = (lines or ["-"]) + [f"in {line}" for line in format_routes(cause["routes"])]
        yield [f"{cause['count']:,}", cause["outcome"], first, f"{cause['file']}:{cause['line']}"]
        yield from (["", "", line, ""] for line in rest)
    if other_count := flow["diverged"] - sum(cause["count"] for cause in causes):
        yield [f"{other_count:,}", "", "other causes", ""]


def _format_warning_rows(flow: Summary) -> Iterator[list[str]]:
    yield ["count", "warning", "meaning"]
    for entry in flow["warnings"]:
        yield [f"{entry['count']:,}", entry["warning"], WARNING_DESCRIPTIONS[entry["warning"]]]
        yield from (["", "", f"in {line}"] for line in format_routes(entry["routes"]))


def _create_table(rows: Iterator[list[str]]) -> Padding:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in next(rows):
        table.add_column(heading, overflow="fold")
    for row in rows:
        # `Text` prevents brackets in a path from being parsed as markup.
        table.add_row(*(Text(escape_unprintable(cell)) for cell in row))
    return Padding(table, (1, 0, 0, 2), expand=False)


def create_progress() -> Progress:
    """Return a progress bar on stderr, which is shown only on a terminal."""
    stderr = Console(stderr=True)
    return Progress(console=stderr, transient=True, disable=not stderr.is_terminal)


def print_report(flows: list[Summary], *, has_key: bool) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    if len(flows) > 1:
        console.print(_create_table(format_overview_rows(flows)))
        console.print()
    for flow in flows:
        console.print(escape_unprintable(format_title(flow)), style="bold")
        rate = f"{format_percent(flow['diff_rate'])} ({format_rate_details(flow)})"
        console.print(f"  diff rate  {rate if flow['judged'] else 'no comparisons'}")
        console.print(f"  outcomes   {format_counts(flow['outcomes'])}")
        if flow["dropped"] == flow["dropped_in_flow"]:
            drops = format_counts(flow["dropped_by_reason"])
            console.print(f"  dropped    {escape_unprintable(drops)}")
        if flow["current_calls"]:
            console.print(f"  calls      {format_calls(flow)}")
        console.print(_create_table(_format_duration_rows(flow)))
        if flow["causes"]:
            console.print(_create_table(_format_cause_rows(flow)))
        if flow["warnings"]:
            console.print(_create_table(_format_warning_rows(flow)))
        if flow["routes"]:
            console.print(_create_table(format_route_rows(flow, 20)))
        if flow["outcomes"]["mismatch"] and not flow["paths"] and not has_key:
            console.print(f"\n  {NO_PATHS_HINT}")
        console.print()
