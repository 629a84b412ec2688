"""A shadow gets the serving function's random values, and live code never gets them again."""

import copy
import os
import pickle
import random
import secrets
import uuid
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from django.utils.crypto import get_random_string
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from support import create_module, run_python
from urllib3.filepost import choose_boundary
from werkzeug.security import generate_password_hash

from shadowflow import NoopEncryptionService
from shadowflow._recording import nondeterminism


def draw_after_reseeding():
    random.seed()
    return random.random()


def draw_twice_from_one_state():
    state, first = random.getstate(), random.random()
    random.setstate(state)
    return first, random.random()


def draw_in_threads():
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda _: [uuid.uuid4() for _ in range(50)], range(8)))


GENERATORS = {
    "random": lambda: [random.random(), random.uniform(1, 2), random.expovariate()],
    "choice": lambda: [random.choice("abcdefg"), random.sample(range(999), 9), random.randbytes(9)],
    "gauss": lambda: [random.gauss(5, sigma=2) for _ in range(3)] + [random.random()],
    "secrets": lambda: [secrets.token_urlsafe(), secrets.randbelow(10**9), os.urandom(5)],
    "uuid": lambda: [uuid.uuid1(), uuid.uuid6(1), uuid.uuid7(), uuid.uuid7(), uuid.uuid8()],
    "uuid4": uuid.uuid4,
    "salts": lambda: [get_random_string(9), generate_password_hash("a", "pbkdf2:sha256:1")],
    "reseeded": draw_after_reseeding,
    "restored": draw_twice_from_one_state,
    "threads": draw_in_threads,
}


@pytest.mark.parametrize("name", GENERATORS)
def test_generator_matches_itself(create_flow, name):
    flow = create_flow()
    values = [flow.compare(GENERATORS[name], GENERATORS[name]) for _ in range(2)]
    assert (flow.outcomes, values[0] != values[1]) == (["match"] * 2, True)


@pytest.mark.parametrize(
    ("current", "candidate", "outcome"),
    [
        (lambda: secrets.token_hex(16), lambda: os.urandom(16).hex(), "match"),
        (lambda: secrets.token_hex(16), choose_boundary, "match"),
        (choose_boundary, lambda: secrets.token_hex(16), "match"),
        (lambda: choose_boundary() and uuid.uuid4(), uuid.uuid4, "match"),
        (lambda: secrets.token_hex(8), lambda: uuid.uuid4() and secrets.token_hex(8), "match"),
        (lambda: uuid.uuid4() and 3, lambda: len({uuid.uuid4() for _ in range(3)}), "match"),
        (lambda: random.seed(1) or random.random(), lambda: random.Random(1).random(), "match"),
        (lambda: secrets.token_hex(16), lambda: secrets.token_hex(8), "mismatch"),
        (lambda: secrets.randbits(64), lambda: random.getrandbits(64), "mismatch"),
        (lambda: [uuid.uuid4(), uuid.uuid4()], lambda: [uuid.uuid4()] * 2, "mismatch"),
        (lambda: random.seed(1) or random.random(), lambda: random.random(), "mismatch"),
        (lambda: random.random(), lambda: random.seed(2) or random.random(), "mismatch"),
        (*[RandomIdGenerator().generate_trace_id] * 2, "mismatch"),
    ],
)
def test_rewrite(create_flow, current, candidate, outcome):
    flow = create_flow()
    flow.compare(current, candidate)
    assert flow.outcomes == [outcome]


def test_values_past_the_limit_are_not_replayed(create_flow, monkeypatch):
    monkeypatch.setattr(nondeterminism, "MAX_DRAWS", 2)
    flow = create_flow()
    flow.compare(*[lambda: [random.random() for _ in range(3)]] * 2)
    assert flow.line["paths"] == ["$[2]"]


@pytest.mark.parametrize(
    "source",
    [
        """
        import functools, secrets
        @functools.cache
        def get_key():
            return secrets.token_hex()
        """,
        """
        import secrets
        key = None
        def get_key():
            global key
            if key is None:
                key = secrets.token_hex()
            return key
        """,
        """
        import secrets
        key = None
        def get_key():
            global key
            new_key = secrets.token_hex()
            if key is None:
                key = new_key
            return key
        """,
        """
        import functools, secrets
        class Service:
            key = functools.cached_property(lambda self: secrets.token_hex())
        service = Service()
        def get_key():
            return service.key
        """,
    ],
)
def test_lazily_initialized_variable_gets_no_replayed_value(create_flow, source):
    flow = create_flow()
    module = create_module(source + "def issue_token(): return get_key() and secrets.token_hex()")
    token = flow.compare(secrets.token_hex, module.issue_token)
    assert flow.outcomes == ["match"]
    assert module.get_key() != token


def test_case_holds_no_random_bytes(create_flow):
    flow = create_flow(encryption=NoopEncryptionService(), capture_inputs=True)
    token = flow.compare(lambda: [uuid.uuid4()], lambda: [uuid.uuid4(), 2])[0]
    assert flow.payload["inputs"]["draws"] == []
    assert token.hex[-12:] not in str(flow.payload)


def test_tokens_stay_unique_across_threads_and_forks():
    run_python("""
        from concurrent.futures import ThreadPoolExecutor
        from os import urandom
        from random import random
        import multiprocessing, shadowflow, uuid

        def create_tokens(create_uuid=uuid.uuid7):
            return urandom(16), random(), create_uuid()

        def collect_tokens(_):
            with ThreadPoolExecutor(4) as pool:
                calls = [pool.submit(flow.compare, create_tokens, create_tokens) for _ in range(99)]
            assert flow.wait() and flow.stats.match and not flow.stats.diff_rate, flow.stats
            return [token for call in calls for token in call.result()]

        flow = shadowflow.ShadowFlow("f", 100, serve=50)
        tokens = collect_tokens(0)
        with multiprocessing.get_context("fork").Pool(2) as processes:
            tokens += sum(processes.map(collect_tokens, range(2)), [])
        assert len(set(tokens)) == len(tokens) == 891
    """)


@pytest.mark.parametrize(("module", "name", "args"), [(os, "urandom", [4]), (random, "random", [])])
def test_patched_function_behaves_like_a_builtin(create_flow, module, name, args):
    create_flow()
    function = getattr(module, name)
    holder = type("Holder", (), {"generate": function})()
    copies = holder.generate, pickle.loads(pickle.dumps(function)), copy.deepcopy(function)
    assert {type(item(*args)) for item in copies} == {type(function(*args))}
    assert function.__name__ == name
    assert mock.create_autospec(function, return_value=1)(*args) == 1
