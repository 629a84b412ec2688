"""A corpus stores sampled calls with their results, and a replay is compared with those."""

import collections
import dataclasses
import datetime
import enum
import random
import secrets
import sqlite3
import threading
import time
import uuid
from contextlib import closing
from decimal import Decimal

import limits
import pytest
import time_machine
from support import get_paths

from shadowflow import ShadowFlow, Stats, effects
from shadowflow.testing import assert_diff_rate_below, load_cases, replay_cases, run_suite

real_calls = []
CONFIGURATION = {}
LIMITS = limits.storage.MemoryStorage()
Dimensions = collections.namedtuple("Dimensions", "size weight")


@dataclasses.dataclass
class Cart:
    items: list


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


class OutOfStockError(Exception):
    pass


@effects.reads
def get_price(item):
    real_calls.append(item)
    return len(item)


@effects.reads
def get_dimensions():
    return Dimensions(Size.SMALL, 3)


@effects.writes
def charge(cents):
    real_calls.append(cents)


def pay(cart):
    charge(total := sum(map(get_price, cart.items)))
    return {"total": total}


@pytest.fixture
def create_recording_flow(create_flow, encryption, tmp_path):
    real_calls.clear()
    return lambda *args, **options: create_flow(
        *args, **{"encryption": encryption, "corpus": tmp_path / "corpus", **options}
    )


@pytest.fixture
def load_corpus(private_key):
    def load(flow):
        assert flow.get_events("case_omitted") == []
        real_calls.clear()
        return load_cases(flow.corpus, keys=[private_key], types=[Cart, Size, OutOfStockError])

    return load


@pytest.fixture
def record(create_recording_flow, load_corpus):
    def record_cases(function, *args, **options):
        flow = create_recording_flow(**options)
        flow.record_call(function, *args)
        return load_corpus(flow)

    return record_cases


def replay(function, cases, live_reads=False, **options):
    flow = ShadowFlow("replay", 0, **options)
    [comparison] = replay_cases(flow, function, cases, live_reads=live_reads)
    return comparison


def test_recorded_call_runs_once_and_logs_nothing(create_recording_flow):
    flow = create_recording_flow()
    assert flow.record_call(pay, Cart(["tea"])) == {"total": 3}
    assert flow.wait()
    assert (real_calls, flow.lines, flow.comparisons) == (["tea", 3], [], [])
    assert flow.stats == Stats(sampled=1, recorded=1)


def test_replay_compares_the_result_and_the_writes(record):
    def overcharge(cart):
        charge(get_price("tea") + 1)
        return {"total": 3}

    cases = record(pay, Cart(["tea"]))
    assert replay(pay, cases).outcome == "match"
    assert get_paths(replay(overcharge, cases)) == ["@.calls.charge[0].cents"]
    assert get_paths(replay(lambda cart: pay(cart) | {"total": 4}, cases)) == ["$.total"]
    assert replay(lambda cart: {"total": 3}, cases).outcome == "mismatch"
    assert replay(lambda cart: 1 / 0, cases).outcome == "error"
    assert real_calls == []


def test_read_that_the_case_lacks_fails_closed(record):
    def pay_after_another_read(cart):
        return get_price("bag") and pay(cart)

    cases = record(pay, Cart(["tea"]))
    comparison = replay(pay_after_another_read, cases)
    assert (comparison.outcome, real_calls) == ("uncomparable", [])
    assert "live_reads" in comparison.reason
    assert replay(pay_after_another_read, cases, live_reads=True).outcome == "match"
    assert real_calls == ["bag"]


def test_recorded_enum_and_named_tuple_need_no_listing(create_recording_flow, private_key):
    flow = create_recording_flow()
    flow.record_call(get_dimensions)
    assert flow.wait()
    assert replay(get_dimensions, load_cases(flow.corpus, keys=[private_key])).outcome == "match"


def test_rate_limit_is_compared_by_its_key(record):
    def hit_limit(key="alice"):
        return limits.strategies.FixedWindowRateLimiter(LIMITS).hit(limits.parse("1/day"), key)

    cases = record(hit_limit)
    assert replay(hit_limit, cases).outcome == "match"
    assert get_paths(replay(lambda: hit_limit("bob"), cases)) == ["@.limits[0].digest"]


def test_caught_missing_read_still_fails_closed(record):
    def pay_despite_errors(cart):
        try:
            get_price("bag")
        except BaseException:
            return {"total": 0}

    assert replay(pay_despite_errors, record(lambda _: {"total": 0}, 1)).outcome != "match"


@pytest.mark.parametrize(
    ("value", "other"),
    [
        (Decimal("1.10"), 1.1),
        (1, True),
        (2**70, 2**70 + 1),
        (float("nan"), 0.0),
        (b"\xff", "\xff"),
        ("\ud800", "?"),
        ({1: "a"}, {"1": "a"}),
        ({(1, 2): None}, {(1, 3): None}),
        ({"dict": []}, {}),
        ({1, 2}, {1, 3}),
        (Size.SMALL, Size.LARGE),
        (Cart([1]), {"items": [1]}),
        (frozendict(a=1), frozendict(a=2)),
        (collections.deque([1]), collections.deque([2])),
        (uuid.UUID(int=1), uuid.UUID(int=2)),
        (datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1)),
        (datetime.timedelta(1), datetime.timedelta(2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_stored_result_equals_only_itself(record, value, other):
    cases = record(lambda: [value])
    assert replay(lambda: [value], cases).outcome == "match"
    assert replay(lambda: [other], cases).outcome == "mismatch"


def test_changes_to_arguments_and_output_are_stored(record):
    def add_item(cart, item="bag", text="added"):
        cart.items.append(item)
        print(text)

    cases = record(add_item, Cart([]))
    assert replay(add_item, cases).outcome == "match"
    assert replay(lambda cart: add_item(cart, item="box"), cases).outcome == "mismatch"
    assert replay(lambda cart: add_item(cart, text="removed"), cases).outcome == "mismatch"


def test_exception_is_stored(create_recording_flow, load_corpus):
    def reserve(quantity, error_type=OutOfStockError):
        raise error_type(quantity)

    flow = create_recording_flow(compare_errors=True)
    with pytest.raises(OutOfStockError):
        flow.record_call(reserve, 2)
    cases = load_corpus(flow)
    assert replay(reserve, cases, compare_errors=True).outcome == "match"
    for function in str, lambda _: reserve(3), lambda _: reserve(2, KeyError):
        assert replay(function, cases, compare_errors=True).diverged


def test_replay_has_the_recorded_time_and_randomness(record):
    def create_voucher():
        is_expired = time.time() > datetime.datetime(2021, 1, 1).timestamp()
        values = secrets.token_hex(), uuid.uuid4(), uuid.uuid7(), random.choice(range(10**9))
        return is_expired, datetime.date.today(), datetime.datetime.now(), values

    with time_machine.travel(datetime.datetime(2020, 2, 29, 12, tzinfo=datetime.UTC)):
        cases = record(create_voucher)
    assert not replay(create_voucher, cases).diverged
    assert not replay(create_voucher, cases).diverged
    assert datetime.date.today().year > 2020


def test_draws_of_other_threads_are_replayed(record):
    def draw_in_thread():
        tokens = []
        thread = threading.Thread(target=lambda: tokens.append(secrets.token_hex()))
        thread.start(), thread.join()
        return tokens

    assert replay(draw_in_thread, record(draw_in_thread)).outcome == "match"


def test_gate_fails_if_current_does_not_reproduce_the_result(record):
    def get_limit():
        return CONFIGURATION.get("limit", 0)

    CONFIGURATION["limit"] = 5
    cases, flow = record(get_limit), ShadowFlow("gate", 0)
    assert_diff_rate_below(run_suite(flow, get_limit, get_limit, cases), 0)
    CONFIGURATION.clear()
    with pytest.raises(AssertionError, match="does not reproduce"):
        assert_diff_rate_below(run_suite(flow, get_limit, int, cases), 0)


def test_sql_is_replayed_without_its_database(record, tmp_path):
    path = tmp_path / "shop.db"
    connect = effects.database(lambda: sqlite3.connect(f"file:{path}?mode=rw", uri=True))

    def sell(quantity, fee=0):
        with closing(connect()) as connection, connection:
            [[stock]] = connection.execute("select stock from item")
            connection.execute("update item set stock = ?", [stock - quantity - fee])
        return stock

    with closing(sqlite3.connect(path)) as connection:
        connection.execute("create table item as select 7 as stock")
    cases = record(sell, 2)
    path.unlink()
    assert replay(sell, cases).outcome == "match"
    assert replay(lambda quantity: sell(quantity, fee=1), cases).outcome == "mismatch"


def test_compared_calls_are_stored_too(create_recording_flow, load_corpus):
    flow = create_recording_flow()
    for candidate in abs, str, lambda _: open(flow.corpus.parent / "a", "w").fileno():  # noqa: SIM115
        flow.compare(abs, candidate, -1)
    assert flow.outcomes.count("match") == 1
    comparisons = replay_cases(ShadowFlow("replay", 0), abs, load_corpus(flow))
    assert [comparison.outcome for comparison in comparisons] == ["match"] * 3


def test_common_calls_do_not_displace_rare_ones(create_recording_flow, load_corpus):
    flow = create_recording_flow()
    for items in [["tea"]] * 50 + [["tea", "bag"]]:
        flow.record_call(pay, Cart(items))
        assert flow.wait()
    assert collections.Counter(len(case.args[0].items) for case in load_corpus(flow)) == {
        1: 20,
        2: 1,
    }
    assert flow.stats == Stats(sampled=51, recorded=51)


def test_percentage_applies_to_recorded_calls(create_recording_flow):
    flow = create_recording_flow(10, max_concurrent=1000)
    assert sum(flow.record_call(abs, -1) for _ in range(5000)) == 5000
    assert flow.wait()
    assert 300 < flow.stats.sampled < 700


@pytest.mark.parametrize("obstacle", ["file", "corpus_max_bytes"])
def test_failed_write_drops_the_call(create_recording_flow, tmp_path, obstacle):
    (tmp_path / "file").touch()
    options = {"corpus": tmp_path / "file"} if obstacle == "file" else {obstacle: 100}
    flow = create_recording_flow(**options)
    assert flow.record_call(abs, -1) == flow.compare(abs, abs, -1) == 1
    assert (flow.drops, flow.outcomes) == ({"corpus": 2}, ["match"])
    assert "corpus_max_bytes" in flow.get_events("case_omitted")[0]["reason"]


def test_reason_of_an_omitted_case_has_no_content(create_recording_flow):
    flow = create_recording_flow()
    flow.record_call(lambda: {"alice@example.com": threading.Lock()})
    [line] = flow.get_events("case_omitted")
    assert "lock" in line["reason"]
    assert flow.drops == {"corpus": 1}
    assert "alice" not in str(flow.lines)


def test_invalid_use_names_its_cause(create_flow, record, tmp_path):
    with pytest.raises(ValueError, match="corpus needs encryption"):
        ShadowFlow("flow", 1, corpus=tmp_path)
    with pytest.raises(ValueError, match="corpus=<directory>"):
        create_flow().record_call(int)
    with pytest.raises(ValueError, match="no stored result"):
        replay(int, [1])
    record(pay, Cart([]))
    with pytest.raises(ValueError, match="key"):
        load_cases(tmp_path / "corpus")
