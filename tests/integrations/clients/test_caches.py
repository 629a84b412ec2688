import contextvars
from functools import partial

import flask
import flask_caching
import pytest
from apps.django_site import close_database, use_database
from django.core.cache import cache
from django.core.cache.backends.locmem import LocMemCache
from django.core.management import call_command
from django.template import engines
from django.template.response import SimpleTemplateResponse
from django.test import override_settings
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ObservedFlow

DJANGO_BACKENDS = {
    "locmem": "locmem.LocMemCache",
    "file": "filebased.FileBasedCache",
    "db": "db.DatabaseCache",
    "redis": "redis.RedisCache",
}


@pytest.fixture(params=DJANGO_BACKENDS)
def backend(request, tmp_path):
    kind = request.param
    location = {"file": tmp_path / "cache", "db": "cache_table"}.get(kind, "test")
    location = request.getfixturevalue("redis_url") if kind == "redis" else location
    use_database(f"sqlite:///{tmp_path}/test.db")
    default = {
        "BACKEND": f"django.core.cache.backends.{DJANGO_BACKENDS[kind]}",
        "LOCATION": str(location),
    }
    with override_settings(CACHES={"default": default}):
        call_command("createcachetable")
        cache.clear()
        yield kind
    close_database()


def test_candidate_does_not_read_value_stored_by_current(create_flow, backend):
    flow = create_flow()
    for key in "abc":
        flow.compare(
            lambda key: cache.get_or_set(key, lambda: 1),
            lambda key: cache.get_or_set(key, lambda: 2),
            key,
        )
    assert flow.outcomes == ["mismatch"] * 3
    assert cache.get_many(list("abc")) == dict.fromkeys("abc", 1)


def test_overwritten_key_misses_and_other_keys_are_read(create_flow, backend):
    flow = create_flow()
    cache.set_many({"written": "old", "untouched": "kept"})
    flow.compare(
        lambda: cache.set("written", "new") or [None, "kept", True, None],
        lambda: [
            cache.get("written"),
            cache.get("untouched"),
            "untouched" in cache,
            cache.get("x"),
        ],
    )
    assert flow.outcomes == ["match"], flow.line


def test_expired_entry_is_a_miss(create_flow, backend):
    flow = create_flow()
    cache.set("old", 1, timeout=-5)
    flow.compare(lambda: None, lambda: cache.get("old"))
    assert flow.outcomes == ["match"], flow.line


def test_concurrent_increments_are_replayed(create_flow, backend):
    def increment_twice(increment_concurrently):
        first = cache.incr("hits")
        contextvars.Context().run(increment_concurrently)
        return first, cache.incr("hits"), cache.get("hits")

    cache.set("hits", 10)
    flow = create_flow()
    result = flow.compare(
        lambda: increment_twice(lambda: cache.incr("hits", 5)), lambda: increment_twice(int)
    )
    assert (result, flow.outcomes, cache.get("hits")) == ((11, 17, 17), ["match"], 17)


def _build_fragment(text):
    source = "{% load cache %}{% cache 60 side %}" + text + "{% endcache %}"
    return engines["django"].from_string(source)


def test_template_fragment_is_not_shared(create_flow, backend):
    flow = create_flow()
    flow.compare(
        lambda: _build_fragment("right").render(), lambda: _build_fragment("wrong").render()
    )
    assert (flow.outcomes, _build_fragment("later").render()) == (["mismatch"], "right")


def test_rendering_for_snapshot_stores_no_fragment(create_flow, backend):
    """Neither side reads a fragment that the other side or the caller stored."""
    flow = create_flow()

    def create_view(text):
        return lambda: SimpleTemplateResponse(_build_fragment(text))

    flow.compare(create_view("right"), create_view("wrong"))
    assert (flow.outcomes, _build_fragment("live").render()) == (["mismatch"], "live")
    flow.compare(create_view("right"), create_view("wrong"))
    assert flow.outcomes == ["mismatch"] * 2


_KEYS = st.sampled_from("abc")
_KEY_LISTS = st.lists(_KEYS, min_size=1, unique=True)
_VALUES = st.integers(0, 3)
_PAIRS = st.dictionaries(_KEYS, _VALUES, min_size=1)


def _build_programs(key_methods, value_methods, bulk_steps):
    steps = (
        st.tuples(st.sampled_from(key_methods), _KEYS)
        | st.tuples(st.sampled_from(value_methods), _KEYS, _VALUES)
        | st.tuples(st.just("set_many"), _PAIRS)
        | bulk_steps
        | st.tuples(st.just("clear"))
    )
    return st.lists(steps, max_size=8)


def _run_program(cache, program):
    results = []
    for name, *args in program:
        try:
            results.append(getattr(cache, name)(*args))
        except ValueError:
            results.append("missing")
    return results


def _check_programs(cache, programs, get_contents):
    """A program matches itself, and no shadow changes the final contents of the cache."""
    flow = ObservedFlow(100)

    @settings(max_examples=40)
    @given(_PAIRS, programs, programs)
    def check_program(initial_contents, program, other_program):
        def reset_cache():
            cache.clear()
            cache.set_many(initial_contents)

        reset_cache()
        expected, final_contents = _run_program(cache, program), get_contents()
        for candidate in program, other_program:
            reset_cache()
            flow.lines.clear()
            result = flow.compare(
                lambda: _run_program(cache, program), partial(_run_program, cache, candidate)
            )
            assert flow.outcomes in (["match"], ["match" if candidate is program else "mismatch"])
            assert (result, get_contents()) == (expected, final_contents)

    check_program()


def test_random_programs_on_django_caches(backend):
    programs = _build_programs(
        ["get", "has_key", "delete", "incr", "decr", "touch", "incr_version"],
        ["set", "add", "get_or_set", "incr", "get"],
        st.tuples(st.sampled_from(["get_many", "delete_many"]), _KEY_LISTS),
    )
    _check_programs(
        cache,
        programs,
        lambda: [cache.get_many(list("abc"), version=version) for version in (1, 2)],
    )


@pytest.fixture(params=["SimpleCache", "FileSystemCache", "RedisCache", "NullCache"])
def flask_cache(request, tmp_path, redis_url):
    config = {"CACHE_TYPE": request.param, "CACHE_DIR": str(tmp_path), "CACHE_REDIS_URL": redis_url}
    app = flask.Flask(__name__)
    extension = flask_caching.Cache(app, config={**config, "CACHE_NO_NULL_WARNING": True})
    with app.app_context():
        extension.clear()
        yield extension


def test_random_programs_on_flask_caches(flask_cache):
    bulk_steps = st.tuples(st.sampled_from(["get_many", "get_dict", "delete_many"]), _KEYS, _KEYS)
    programs = _build_programs(
        ["get", "has", "delete", "inc", "dec"], ["set", "add", "inc"], bulk_steps
    )
    _check_programs(flask_cache.cache, programs, lambda: flask_cache.get_many(*"abc"))


MEMOIZED = {}


def test_memoize(create_flow, flask_cache):
    @flask_cache.memoize(args_to_ignore=["amount"])
    def price(item, amount):
        return amount

    flow, MEMOIZED["price"] = create_flow(), price
    assert flow.compare(lambda: MEMOIZED["price"]("a", 1), lambda: MEMOIZED["price"]("a", 2)) == 1
    assert flow.outcomes == ["mismatch"]
    flow.compare(lambda: MEMOIZED["price"]("a", 1), lambda: MEMOIZED["price"]("a", 1))
    assert (flow.outcomes, price("a", 1)) == (["mismatch", "match"], 1)


@pytest.mark.parametrize(
    ("candidate", "outcome"),
    [
        (lambda: cache.delete_many(["b", "a"]), "match"),
        (lambda: [cache.delete("b"), cache.delete("a"), cache.set("c", 1)], "match"),
        (lambda: cache.delete("a"), "mismatch"),
        (lambda: cache.delete_many(["a", "b"], version=2), "mismatch"),
        (lambda: [cache.delete_many(["a", "b"]), cache.clear()], "mismatch"),
    ],
)
def test_deletions_are_compared_in_any_order(create_flow, backend, candidate, outcome):
    flow = create_flow()
    cache.set_many(dict.fromkeys("abc", 0))
    flow.compare(lambda: len([cache.delete("a"), cache.delete("b")]), lambda: [candidate(), 2][1])
    assert (flow.outcomes, cache.get_many(list("abc"))) == ([outcome], {"c": 0})
    assert all(path.startswith("@.cache[") for path in flow.comparisons[0].paths)


@pytest.mark.parametrize("flask_cache", ["SimpleCache", "RedisCache"], indirect=True)
@pytest.mark.parametrize("args", [(), ("tea",)])
def test_delete_memoized_is_compared(create_flow, flask_cache, args):
    MEMOIZED["price"] = flask_cache.memoize()(lambda item: 1)

    def invalidate_price():
        flask_cache.delete_memoized(MEMOIZED["price"], *args)

    flow = create_flow()
    for candidate, outcome in (invalidate_price, "match"), (lambda: None, "mismatch"):
        flow.compare(invalidate_price, candidate)
        assert flow.outcomes[-1] == outcome


def test_backend_with_different_signature_serves_caller(create_flow):
    class CustomCache(LocMemCache):
        def delete(self, name):
            return f"deleted {name}"

    flow, custom_cache = create_flow(), CustomCache("custom", {})
    assert flow.compare(lambda: custom_cache.delete(name="a"), lambda: "deleted a") == "deleted a"
    assert flow.outcomes == ["uncomparable"]
