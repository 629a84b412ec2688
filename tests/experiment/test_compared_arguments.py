"""Where `current` returns None, what each side did to its arguments is compared."""

import hashlib
import logging
import sqlite3
import threading
from contextlib import closing

import pytest
import requests
from PIL import Image
from support import get_paths

from shadowflow import ShadowFlow
from shadowflow.testing import Case, assert_diff_rate_below, run_suite


class Account:
    def __init__(self, *resources):
        self.balance, self.history = 100, [self]
        self.lock, self.log, self.resources = threading.Lock(), logging.getLogger("a"), resources

    def debit(self, cents):
        with self.lock:
            self.balance -= cents

    def credit(self, cents):
        self.balance += cents


def test_self_is_compared_despite_locks_clients_and_cycles(create_flow):
    with closing(sqlite3.connect(":memory:")) as connection:
        flow, account = create_flow(), Account(connection, requests.Session(), iter("ab"), print)
        for candidate in account.debit, account.credit:
            flow.compare(account.debit, candidate, 10)
            assert flow.wait()
    assert [comparison.paths for comparison in flow.comparisons] == [
        (),
        ("@.arguments.self.balance",),
    ]
    assert (flow.outcomes[0], account.balance) == ("match", 80)


def test_common_closure_variable_is_compared(create_flow):
    flow, account = create_flow(), Account()
    flow.compare(lambda: account.debit(1), lambda: account.debit(2))
    assert flow.line["paths"] == ["@.arguments.account.balance"]


def run_case(current, candidate, case, **options):
    return run_suite(ShadowFlow("f", 0, **options), current, candidate, [case])


def test_positional_and_keyword_arguments_are_compared():
    def append_items(first, *, second):
        first.append(1), second.append(2)

    [comparison] = run_case(append_items, lambda *_, **__: None, Case([], second=[]))
    assert get_paths(comparison) == ["@.arguments[0][0]", "@.arguments.second[0]"]


def test_arguments_are_not_compared_with_a_result_or_when_ignored():
    assert run_case(list.pop, max, [1, 2])[0].outcome == "match"
    assert run_case(list.clear, list.sort, [1, 2], ignore=["@"])[0].outcome == "match"


def test_unreadable_argument_is_never_a_match():
    [comparison] = run_case(
        lambda image: image.thumbnail((1, 1)), lambda _: None, Image.new("L", (4, 4))
    )
    assert comparison.diverged


def test_gate_needs_a_changed_argument():
    assert_diff_rate_below(run_case(list.sort, list.sort, [2, 1]), 0)
    with pytest.raises(AssertionError, match="nothing to judge"):
        assert_diff_rate_below(run_case(list.sort, list.sort, [1, 2]), 0)


def test_class_keys_are_distinguished():
    def increment_field(fields):
        fields[str] += 1

    assert run_case(increment_field, increment_field, {int: 1, str: 2})[0].outcome == "match"
    assert run_case(increment_field, lambda _: None, {int: 1, str: 2})[0].outcome == "mismatch"


def test_unreadable_argument_is_located_under_writes():
    [comparison] = run_case(lambda _: None, lambda _: None, [0, hashlib.md5()])
    assert comparison.reason.startswith("current writes") and comparison.reason.endswith(
        "@.arguments[0][1]"
    )
