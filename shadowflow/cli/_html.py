"""Renders the report as one HTML page, with inline SVG and no scripts."""

import math
from datetime import datetime
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from .._terminal import escape_unprintable
from . import _console
from ._statistics import SectionStatistics, Summary

type Chart = dict[str, Any]
"""Coordinates are in a unit square with y pointing up. The template scales them."""

_QUANTILES = [step / 200 for step in range(201)]
_RATE_AXIS_LIMITS = (0.002, 0.01, 0.02, 0.04, 0.1, 0.2, 0.4, 0.6, 1)


def _build_rate_chart(timeline: list[Summary]) -> Chart | None:
    if not timeline:
        return None
    times = [datetime.fromisoformat(period["start"]) for period in timeline]
    span = times[-1] - times[0]
    max_rate = max(period["diff_rate"] for period in timeline)
    y_limit = next((limit for limit in _RATE_AXIS_LIMITS if limit >= max_rate * 1.2), 1)
    points = [
        {
            "x": (time - times[0]) / span if span else 0.5,
            "y": period["diff_rate"] / y_limit,
            "low": period["diff_rate_interval"][0] / y_limit,
            "high": min(period["diff_rate_interval"][1] / y_limit, 1),
            "label": f"{time}: {period['diverged']:,} of {period['judged']:,}",
        }
        for time, period in zip(times, timeline, strict=True)
    ]
    return {
        "points": points,
        "x_ticks": [(0, times[0]), (1, times[-1])] if span else [(0.5, times[0])],
        "y_ticks": [(y, f"{y * y_limit * 100:g}%") for y in (0, 0.5, 1)],
    }


def _build_duration_chart(section: SectionStatistics) -> Chart | None:
    curves = {
        field.removesuffix("_ms"): [
            (math.log10(max(sketch.get_quantile(y) or 0, 0.001)), y) for y in _QUANTILES
        ]
        for field, sketch in section.durations.items()
        if sketch.get_quantile(0.5) is not None
    }
    if not curves:
        return None
    low = math.floor(min(curve[0][0] for curve in curves.values()))
    span = math.floor(max(curve[-1][0] for curve in curves.values())) + 1 - low
    labels = [_console.format_milliseconds(10 ** (low + step)) for step in range(span + 1)]
    return {
        "lines": {side: [((x - low) / span, y) for x, y in curves[side]] for side in curves},
        "x_ticks": [(step / span, label) for step, label in enumerate(labels)],
        "y_ticks": [(y, f"{y:.0%}") for y in (0, 0.5, 1)],
    }


def render_page(sections: list[tuple[Summary, SectionStatistics]], read_errors: list[str]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["escape_unprintable"] = escape_unprintable
    flows = [
        summary
        | {"rate_chart": _build_rate_chart(summary["timeline"])}
        | {"duration_chart": _build_duration_chart(section)}
        for summary, section in sections
    ]
    template = environment.get_template("report.html")
    return template.render(flows=flows, read_errors=read_errors, console=_console)
