"""Each side's own reading of the clock is ignored, and any other difference in a time is not."""

import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from email.utils import formatdate
from urllib.parse import urlencode

import itsdangerous
import jwt
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import run_python

from shadowflow import ShadowFlow, effects
from shadowflow._recording.clock import TimeSpan, is_same_clock_reading
from shadowflow.testing import run_suite

PRECISE_FORMATS = {
    "seconds": float,
    "decimal": lambda now: Decimal(repr(now)),
    "milliseconds": lambda now: int(now * 1e3),
    "rounded": lambda now: round(now * 1e3),
    "microseconds": lambda now: int(now * 1e6),
    "nanoseconds": lambda now: int(now * 1e9),
    "naive": datetime.fromtimestamp,
    "aware": lambda now: datetime.fromtimestamp(now, UTC),
    "iso": lambda now: datetime.fromtimestamp(now, UTC).isoformat(),
    "page": lambda now: f"<p>Sent {datetime.fromtimestamp(now)}</p>".encode(),
    "log": lambda now: f"{datetime.fromtimestamp(now):%F %T,%f}"[:-3] + " INFO",
    "compact": lambda now: f"{datetime.fromtimestamp(now):%Y%m%d%H%M%S%f}",
    "query": lambda now: urlencode({"since": datetime.fromtimestamp(now, UTC).isoformat()}),
}
WHOLE_SECOND_FORMATS = {
    "integer": int,
    "url": lambda now: f"/static/app.js?v={int(now)}",
    "file": lambda now: f"export_{datetime.fromtimestamp(now):%Y%m%d_%H%M%S}.csv",
}
FORMATS = PRECISE_FORMATS | WHOLE_SECOND_FORMATS
START = 1_800_000_000
offsets = st.integers(-86_000, 86_000) | st.integers(-900, 900).map(lambda days: days * 86_400)


@st.composite
def runs(draw):
    """Return the span of each side, and a time at which it read the clock."""
    start, sides = START + draw(st.floats(0, 1)), []
    for _ in range(2):
        now = start + draw(st.floats(0, 0.2))
        sides.append((TimeSpan(start, now + draw(st.floats(0, 0.2))), now))
        start = sides[-1][0].end + draw(st.floats(0, 3))
    return sides


def is_agreement(sides, first, second):
    return first == second or is_same_clock_reading(first, sides[0][0], second, sides[1][0])


@given(runs(), st.sampled_from(list(FORMATS.values())), offsets)
def test_same_offset_agrees(sides, format_time, offset):
    assert is_agreement(sides, *(format_time(now + offset) for _, now in sides))


@given(runs(), st.sampled_from(list(FORMATS)), offsets, offsets)
def test_wrong_offset_is_a_difference(sides, name, offset, error):
    # A time in whole seconds does not show whether it was read before or after a second began.
    assume(abs(error) > (2 if name in WHOLE_SECOND_FORMATS else 0))
    first, second = FORMATS[name](sides[0][1] + offset), FORMATS[name](sides[1][1] + offset + error)
    assume(first != second)
    assert not is_agreement(sides, first, second)


@given(runs(), st.permutations([name for name in FORMATS if name != "rounded"]))
def test_wrong_unit_or_format_is_a_difference(sides, names):
    first, second = (FORMATS[name](now) for name, (_, now) in zip(names, sides, strict=False))
    assert not is_same_clock_reading(first, sides[0][0], second, sides[1][0])


@given(runs(), st.integers(10**9, 3 * 10**9 - 10**6), st.sampled_from([0, 3, 6, 9]), st.data())
def test_id_is_a_difference_unless_it_advances_like_the_clock(sides, seconds, digits, data):
    first = seconds * 10**digits + data.draw(st.integers(0, 10**digits - 1))
    step = data.draw(st.integers(-5, 5).filter(bool) | st.integers(6, 10**5))
    shortest = sides[1][0].start - sides[0][0].end - 2 / 10**digits - 1e-4
    longest = sides[1][0].end - sides[0][0].start + 2 / 10**digits + 1e-4
    assume(not shortest < step / 10**digits < longest)
    assert not is_agreement(sides, first, first + step)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (1_712_345_678, 1_712_345_679, False),
        ("took 00:00:05", "took 00:00:06", False),
        (f"{START} ok", f"{START + 1} failed", False),
        (f"9{START}", f"9{START + 1}", False),
        ("2027-01-15T08:00:00Z", "2027-01-15T08:00:01+00:00", False),
        ("2027-01-15T08:00:00.500", "2027-01-15T08:00:01.500000", False),
        ("2027-13-45T08:00:00", "2027-13-45T08:00:01", False),
        ("1 second ago", "2 seconds ago", True),
        ("11 seconds ago", "10 seconds ago", False),
        ("11 seconds ago", "14 seconds ago", False),
        (formatdate(START + 300), formatdate(START + 301), True),
        (f"{START} 1712345678", f"{START + 1} 1712345678", True),
    ],
)
def test_values_of_runs_that_are_one_second_apart(first, second, expected):
    spans = TimeSpan(START + 0.4, START + 0.6), TimeSpan(START + 1.4, START + 1.6)
    assert is_same_clock_reading(first, spans[0], second, spans[1]) is expected


@effects.reads
def count_visits(since):
    return time.monotonic()


@effects.writes
def store_visit(at):
    pass


def compare_functions(current, candidate, **options):
    [comparison] = run_suite(ShadowFlow("f", 0, **options), current, candidate, [None])
    return comparison.outcome


@pytest.mark.parametrize("name", ["seconds", "nanoseconds", "aware", "iso", "page", "query"])
@pytest.mark.parametrize("rules", [{}, {"unordered": ["rows"]}])
def test_clock_is_ignored_in_results_writes_and_reads(name, rules):
    def read_clock():
        return FORMATS[name](time.time() - 45)

    def place_order(_):
        store_visit(read_clock())
        return {"visits": count_visits(read_clock()), "rows": [[read_clock(), n] for n in (1, 2)]}

    assert compare_functions(place_order, place_order, **rules) == "ignored"


def test_clock_is_ignored_in_keys_unless_that_would_merge_them():
    assert compare_functions(*[lambda _: {time.time(): 1, "a": 2}] * 2) == "ignored"
    assert compare_functions(lambda _: {time.time(): 1}, lambda _: {time.time(): 2}) == "mismatch"
    functions = (lambda _, n=n: {time.time_ns(): n, time.time_ns() + 1: 2} for n in (1, 3))
    assert compare_functions(*functions) == "mismatch"


def test_another_offset_is_a_mismatch():
    functions = (lambda _, days=days: datetime.now(UTC) + timedelta(days) for days in (30, 31))
    assert compare_functions(*functions) == "mismatch"


def test_django_clock_is_replayed_and_keeps_its_identity():
    run_python("""
        from datetime import timedelta
        from django.conf import settings
        from django.utils import timezone
        from django.utils.timezone import now
        import shadowflow
        from shadowflow.testing import capture

        settings.configure()
        flow, start = shadowflow.ShadowFlow("f", 0), now()
        with capture(flow) as comparisons:
            flow.compare(lambda: now() - start, lambda: now() - start)
            flow.compare(lambda: [now(), now()], lambda: [now()] * 2)
            flow.compare(now, lambda: now() + timedelta(seconds=1))
        assert [item.outcome for item in comparisons] == ["match", "ignored", "mismatch"]
        assert timezone.now is now
    """)


def test_signed_timestamps_are_replayed():
    run_python("""
        import gzip, itsdangerous, jwt, shadowflow, time, time_machine
        from shadowflow.testing import capture

        flow, key = shadowflow.ShadowFlow("f", 0), "a" * 32
        signers = [
            lambda: itsdangerous.TimestampSigner(key).sign("a"),
            lambda: gzip.compress(b"a", mtime=None),
            lambda: jwt.encode({"exp": int(time.time()) + 60}, key),
        ]
        with time_machine.travel(1_800_000_000, tick=False) as clock, capture(flow) as comparisons:
            for sign in signers:
                flow.compare(lambda: (sign(), clock.shift(5))[0], sign)
        assert [item.outcome for item in comparisons] == ["match"] * 3, comparisons
    """)


@pytest.mark.parametrize(
    "sign",
    [
        lambda key: itsdangerous.TimestampSigner(key).sign("a"),
        lambda key: jwt.encode({"exp": time.time()}, key),
    ],
)
def test_signature_with_another_key_is_a_mismatch(sign):
    key, other_key = "a" * 32, "b" * 32
    assert compare_functions(lambda _: sign(key), lambda _: sign(key)) == "match"
    assert compare_functions(lambda _: sign(key), lambda _: sign(other_key)) == "mismatch"
