"""Times every other interface, small and large, against the nearest alternative.

python benchmarks/interfaces.py [SECTION ...]
"""

import compileall
import copy
import dataclasses
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from decimal import Decimal
from functools import partial
from pathlib import Path
from statistics import median

import flask
import harness
from deepdiff import DeepDiff
from harness import (
    Baseline,
    Laboratory,
    create_flow,
    create_functions,
    create_orders,
    measure_best_times,
    measure_cpu_per_call,
    rebuild_value,
)
from werkzeug.test import EnvironBuilder, run_wsgi_app

import shadowflow
from shadowflow import effects
from shadowflow.testing import load_cases, run_suite
from shadowflow.wsgi import ShadowMiddleware

SIZES = (10_000, 1_000_000)


def print_result(name, measured, reference=None, reference_name=""):
    line = f"  {name:<44}{measured:>14,.2f} µs"
    if reference:
        line += f"{reference:>14,.2f} µs {reference / measured:>7.1f}x  {reference_name}"
    print(line, flush=True)


def print_process_cpu(name, flow, baseline, expected, actual):
    measured, reference = measure_cpu_per_call(
        [flow, baseline], *create_functions(expected, actual)
    )
    print_result(name, measured[1], reference[1], "baseline")
    assert not flow.stats.uncomparable


def benchmark_calls():
    """Time added to a call that is not shadowed."""

    def current(n):
        return n

    saturated_flow, disabled = create_flow(max_concurrent=1), Laboratory(enabled=False)
    release = threading.Event()
    saturated_flow.compare(int, release.wait)
    flow, callable_flow = create_flow(1e-9), create_flow(lambda: 1e-9)
    decorated = flow.shadow(current)(current)
    cases = {
        "with an argument": lambda: flow.compare(current, current, 1),
        "decorator": lambda: decorated(1),
        "callable percentage": lambda: callable_flow.compare(current, current, 1),
        "dropped call": lambda: saturated_flow.compare(current, current, 1),
    }
    baseline, reference, *measured = measure_best_times(
        lambda: current(1), lambda: disabled.compare(int, int), *cases.values(), seconds=2
    )
    for name, duration in zip(cases, measured, strict=True):
        print_result(name, duration - baseline, reference - baseline, "laboratory, disabled")
    release.set()


class RowHolder:
    def __init__(self, rows):
        self.rows = rows

    def count(self):
        return len(self.rows)


def benchmark_arguments():
    """The caller's CPU for a whole sampled call, with rich rows passed in three forms."""
    for size in SIZES:
        value = create_orders(size, has_rich_types=True)
        call_forms = {"an argument": (len, len, value), "self": (RowHolder(value).count,) * 2}
        call_forms["a closure"] = (lambda value=value: len(value),) * 2
        [reference] = measure_best_times(lambda v=value: copy.deepcopy(v))
        for call_form, call in call_forms.items():
            [(measured, _)] = measure_cpu_per_call([create_flow()], *call)
            print_result(f"{call_form}, {size:,} bytes", measured, reference, "copy.deepcopy")


def measure_caller_cpu(flow, *functions):
    """Return each function's median CPU microseconds on this thread. It waits for each shadow."""
    times = [[] for _ in functions]
    end = time.monotonic() + 1
    while time.monotonic() < end:
        for function, samples in zip(functions, times, strict=True):
            start = time.thread_time()
            function()
            samples.append((time.thread_time() - start) * 1e6)
            flow.wait()
    return map(median, times)


def benchmark_streams():
    """The caller's CPU for iterators, the middleware and `serve`."""
    for size in SIZES:
        rows, flow = create_orders(size)["orders"], create_flow(compare_iterators=True)
        get_rows, _ = create_functions(rows, rows)
        measured, reference = measure_caller_cpu(
            flow,
            lambda f=flow, get=get_rows: list(f.compare(lambda: iter(get()), get)),
            lambda rows=rows: list(map(copy.deepcopy, rows)),
        )
        print_result(
            f"an iterator, {size:,} bytes", measured, reference, "copy.deepcopy of each item"
        )

        lines = list(map(json.dumps, rows))
        get_lines, _ = create_functions(lines, lines)
        [measured] = measure_caller_cpu(
            flow, lambda f=flow, get=get_lines: list(f.compare(lambda: iter(get()), get))
        )
        print_result(f"an iterator of lines, {size:,} bytes", measured)

        create_functions(rows, rows)
        app, environ = flask.Flask("bench"), EnvironBuilder().get_environ()
        app.get("/")(get_rows)
        flow, unsampled_flow = create_flow(), create_flow(1e-9)
        apps = app, ShadowMiddleware(unsampled_flow, app, app), ShadowMiddleware(flow, app, app)
        calls = [partial(run_wsgi_app, wsgi_app, environ, buffered=True) for wsgi_app in apps]
        baseline, unsampled, sampled = measure_caller_cpu(flow, *calls)
        assert flow.stats.match == flow.stats.sampled > 0
        print_result(
            f"middleware, unsampled, {size:,} bytes", unsampled, baseline, "the application alone"
        )
        print_result(
            f"middleware, sampled, {size:,} bytes", sampled, baseline, "the application alone"
        )

    serving, disabled = create_flow(1e-9, serve=50), Laboratory(enabled=False)
    baseline, measured, reference = measure_best_times(
        lambda: 0, lambda: serving.compare(int, int), lambda: disabled.compare(int, int)
    )
    print_result(
        "added to an unsampled call by serve=50",
        measured - baseline,
        reference - baseline,
        "laboratory, disabled",
    )


@effects.reads
def get_price(key):
    return {"key": key, "price": Decimal(key)}


def sum_prices(count):
    return sum(get_price(key)["price"] for key in range(count))


def benchmark_replay():
    """Loading and running one logged case."""
    for count in (5, 500):
        payloads = []
        collector = type(
            "Collector", (), {"encrypt": lambda _, text, into=payloads: into.append(text) or ""}
        )
        flow = create_flow(encryption=collector(), capture_inputs=True)
        flow.compare(sum_prices, str, count)
        flow.wait()
        with tempfile.NamedTemporaryFile("w") as file:
            print(max(payloads, key=len), file=file, flush=True)
            [measured] = measure_best_times(
                lambda f=flow: run_suite(f, sum_prices, sum_prices, load_cases(file.name))
            )
        print_result(f"{count} recorded reads", measured)


def benchmark_objects():
    """Process CPU time of a match. The baseline gets a JSON encoder for each type."""
    import pydantic
    from sqlalchemy import Column, Integer, orm

    fields = list(create_orders(1)["orders"][0])
    row = dataclasses.make_dataclass("Order", fields)
    model = pydantic.create_model("Order", **dict.fromkeys(fields, (object, ...)))
    columns = {name: Column(Integer, primary_key=name == "id") for name in fields}
    mapped = type("Order", (orm.declarative_base(),), {"__tablename__": "t", **columns})

    def create_converter(cls):
        return lambda data: [cls(**order) for order in data["orders"]]

    kinds = {
        "dataclasses": (create_converter(row), vars),
        "pydantic": (create_converter(model), model.model_dump),
        "SQLAlchemy rows": (
            create_converter(mapped),
            lambda order: {name: getattr(order, name) for name in fields},
        ),
        "integer keys": (lambda data: dict(enumerate(data["orders"])), str),
        "Flask response": (
            lambda data: flask.Response(json.dumps(data), mimetype="application/json"),
            lambda response: response.get_json(),
        ),
    }
    for name, (convert, encode) in kinds.items():
        for size in SIZES:
            expected, actual = (
                convert(create_orders(size)),
                convert(rebuild_value(create_orders(size))),
            )
            print_process_cpu(
                f"{name}, {size:,} bytes", create_flow(), Baseline(encode), expected, actual
            )


def generate_variants(data):
    """Yield each rule with a candidate's result that needs it, and DeepDiff's options for it."""
    rows = data["orders"]
    shuffled = random.Random(1).sample(rows, len(rows))
    yield "one leaf", {}, harness.change_one_leaf(data), {}
    yield "one row missing", {}, {**data, "orders": rows[1:]}, {}
    all_different = [
        {**dict.fromkeys(row, -1), "tags": [-1], "ship_to": {"city": -1}} for row in rows
    ]
    yield "everything differs", {}, {**data, "orders": all_different}, {}
    new_timestamps = {**data, "orders": [{**row, "placed_at": "now"} for row in rows]}
    yield (
        "ignore",
        {"ignore": ["..placed_at"]},
        new_timestamps,
        {"exclude_regex_paths": "placed_at"},
    )
    approximate = {**data, "orders": [{**row, "price": row["price"] + 1e-9} for row in rows]}
    yield "abs_tol", {"abs_tol": 1e-6}, approximate, {"math_epsilon": 1e-6}
    reordered = {**data, "orders": shuffled}
    yield "unordered", {"unordered": ["orders"]}, reordered, {"ignore_order": True}
    yield "keyed", {"keyed": {"orders": "id"}}, reordered, {"ignore_order": True}
    yield "normalize", {"normalize": lambda result: result["orders"]}, data, {}


def benchmark_rules():
    """Process CPU time of a comparison, against DeepDiff's diff alone."""
    for size in SIZES:
        expected = create_orders(size)
        for name, options, actual, deepdiff_options in generate_variants(expected):
            actual = rebuild_value(actual)
            [(_, measured)] = measure_cpu_per_call(
                [create_flow(**options)], *create_functions(expected, actual)
            )
            [reference] = measure_best_times(
                partial(DeepDiff, expected, actual, **deepdiff_options)
            )
            print_result(f"{name}, {size:,} bytes", measured, reference, "DeepDiff")
        all_different = list(generate_variants(expected))[2][2]
        print_process_cpu(
            f"everything differs, {size:,} bytes",
            create_flow(),
            Baseline(),
            expected,
            all_different,
        )


def benchmark_scaling():
    """Growth of time and memory: 10,000 against 100,000 rows of three fields."""

    def measure_cost(count, name):
        rows = [{"id": n, "price": n / 7, "placed_at": "then"} for n in range(count)]
        expected = {"orders": rows}
        [(options, actual)] = [
            variant[1:3] for variant in generate_variants(expected) if variant[0] == name
        ]
        flow = create_flow(timeout=None, **options)
        [(_, duration)] = measure_cpu_per_call([flow], *create_functions(expected, actual))
        tracemalloc.start()
        flow.compare(*create_functions(expected, actual))
        flow.wait()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return duration, peak

    for name, *_ in generate_variants(create_orders(1000)):
        small, large = measure_cost(10_000, name), measure_cost(100_000, name)
        print(
            f"  {name:<24}time {large[0] / small[0]:>5.1f}x   memory {large[1] / small[1]:>5.1f}x"
        )


def benchmark_text():
    """Encryption, `canonicalize` and `run_suite`."""
    from cryptography.hazmat.primitives.asymmetric import rsa
    from jwcrypto import jwe, jwk

    key = rsa.generate_private_key(65537, 3072).public_key()
    service, jose_key = shadowflow.PublicKeyEncryptionService(key), jwk.JWK.from_pyca(key)
    header = {"alg": "RSA-OAEP-256", "enc": "A256GCM"}
    for plain in ("x" * 200, "x" * 10_000):
        measured, reference = measure_best_times(
            lambda p=plain: service.encrypt(p),
            lambda p=plain: jwe.JWE(p, header, recipient=jose_key).serialize(compact=True),
        )
        print_result(f"encrypt {len(plain):,} bytes", measured, reference, "jwcrypto")
    expected, actual = (create_orders(10_000), harness.change_one_leaf(create_orders(10_000)))
    encrypted, unencrypted = measure_cpu_per_call(
        [create_flow(encryption=service), create_flow()], *create_functions(expected, actual)
    )
    print_result("added to a mismatch by encryption", encrypted[1] - unencrypted[1])
    for size in SIZES:
        for has_rich_types in (False, True):
            value = create_orders(size, has_rich_types=has_rich_types)
            measured, reference = measure_best_times(
                lambda v=value: shadowflow.canonicalize(v),
                lambda v=value: json.dumps(v, sort_keys=True, default=str),
            )
            print_result(
                f"canonicalize, {'rich' if has_rich_types else 'plain'}, {size:,} bytes",
                measured,
                reference,
                "json.dumps",
            )
    cases, flow = [create_orders(1000 + n % 7) for n in range(10_000)], create_flow()
    measured, reference = measure_best_times(
        lambda: run_suite(flow, dict, dict, cases),
        lambda: [DeepDiff(case, copy.deepcopy(case)) for case in cases],
    )
    print_result("run_suite, 10,000 cases of 1 KB", measured, reference, "deepcopy and DeepDiff")


def benchmark_views():
    """The caller's CPU that the integrations add in a view."""
    import django
    import sqlalchemy  # noqa: F401
    from django.conf import settings
    from django.contrib.sessions.backends.signed_cookies import SessionStore
    from django.test import RequestFactory
    from django.utils.functional import SimpleLazyObject

    def print_overhead(name, integrations, *args):
        costs = []
        for enabled in ([], integrations):
            shadowflow.configure(integrations=enabled)
            arguments = args if enabled else [None] * len(args)
            [(sampled, _)] = measure_cpu_per_call(
                [create_flow()], bool, bool, *arguments, seconds=1
            )
            unsampled_flow = create_flow(1e-9)
            [unsampled] = measure_best_times(
                partial(unsampled_flow.compare, bool, bool, *arguments)
            )
            costs.append((sampled, unsampled))
        print_result(f"{name}, sampled", costs[1][0] - costs[0][0])
        print_result(f"{name}, unsampled", costs[1][1] - costs[0][1])

    headers = {f"X-Header-{n}": "value" for n in range(12)}
    app = flask.Flask(__name__)
    app.secret_key = "bench"
    with app.test_request_context("/?q=1", json={"a": [1, 2]}, headers=headers):
        flask.session["user"] = flask.request.args["q"]
        flask.g.cart = flask.request.json
        print_overhead("Flask and SQLAlchemy", ["flask", "sqlalchemy"])
    settings.configure(
        SECRET_KEY="b", DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3"}}
    )
    django.setup()
    request = RequestFactory().get("/?q=1", headers=headers)
    request.session, request.user = SessionStore(), SimpleLazyObject(lambda: request.GET)
    request.session["user"] = request.GET["q"]
    print_overhead("Django, with the request", ["django"], request)
    shadowflow.configure(integrations=[])


def measure_wall_times(*commands):
    """Return each command's best wall time of three, in microseconds."""
    times = [[] for _ in commands]
    for _ in range(3):
        for command, samples in zip(commands, times, strict=True):
            start = time.perf_counter()
            subprocess.run([sys.executable, *command], check=True, stdout=subprocess.DEVNULL)
            samples.append((time.perf_counter() - start) * 1e6)
    return [min(samples) for samples in times]


def benchmark_commands():
    """Whole processes: `report`, `decrypt` and import."""
    compileall.compile_dir(Path(shadowflow.__file__).parent, quiet=1)  # as installing does
    build_line = partial(harness.build_log_line, random.Random(1))
    with tempfile.TemporaryDirectory() as directory:
        log, key = f"{directory}/log", f"{directory}/key"
        loop = f"import json\nfor line in open({log!r}): json.loads(line)"
        for prefix in ("", "Mar  9 06:00:00 web app[7]: "):
            Path(log).write_text("".join(map(build_line, range(10**6))))
            [reference] = measure_wall_times(["-c", loop])
            Path(log).write_text("".join(prefix + build_line(n) for n in range(10**6)))
            [measured] = measure_wall_times(["-m", "shadowflow", "report", log])
            print_result(
                f"report, a million {'syslog ' * bool(prefix)}lines",
                measured,
                reference,
                "a bare json.loads loop",
            )
        subprocess.run([sys.executable, "-m", "shadowflow", "keygen", key], capture_output=True)
        service = shadowflow.PublicKeyEncryptionService(Path(f"{key}.pub.pem"))
        payload = '{"v":1,"differences":[{"path":"$.a","kind":"added","candidate":"1"}]}'
        tokens = [service.encrypt(payload) for _ in range(2000)]
        Path(log).write_text("".join(build_line(0, encrypted_values=token) for token in tokens))
        jose = (
            f"import json; from jwcrypto import jwe, jwk\n"
            f"key = jwk.JWK.from_pem(open('{key}.pem', 'rb').read())\n"
            f"for x in open({log!r}): jwe.JWE().deserialize(json.loads(x)['encrypted_values'], key)"
        )
        times = measure_wall_times(
            ["-m", "shadowflow", "decrypt", "--key", f"{key}.pem", log], ["-c", jose]
        )
        print_result("decrypt, 2,000 tokens", *times, "a jwcrypto loop")
    imports = ["pass", "import shadowflow", "from shadowflow import ShadowFlow"]
    baseline, package_time, flow_time, reference = measure_wall_times(
        *(["-c", statement] for statement in (*imports, "import dictdiffer, structlog"))
    )
    print_result(
        imports[1], package_time - baseline, reference - baseline, "structlog and dictdiffer"
    )
    print_result(imports[2], flow_time - baseline, reference - baseline, "structlog and dictdiffer")


if __name__ == "__main__":
    print(harness.describe_machine())
    shadowflow.configure(integrations=[])
    for section in (
        benchmark_calls,
        benchmark_arguments,
        benchmark_streams,
        benchmark_replay,
        benchmark_objects,
        benchmark_rules,
        benchmark_scaling,
        benchmark_text,
        benchmark_views,
        benchmark_commands,
    ):
        name = section.__name__.removeprefix("benchmark_")
        if name in sys.argv[1:] or len(sys.argv) == 1:
            print(f"\n{name}: {section.__doc__}")
            section()
