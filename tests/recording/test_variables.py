"""A shadow changes no module or class variable, and code that does not try to still matches."""

import base64
import cProfile
import json
import random
import textwrap

import pytest
from support import create_module, run_python

from shadowflow import NoopEncryptionService, effects

MODULE = """
import bisect, collections, dataclasses, functools, heapq, itertools, logging, random, sys
import threading, types
import cachetools, numpy

count, is_ready, client, table = 0, False, None, None
items, queue, seen = [3, 1, 2], collections.deque([1]), {1}
rates, nested = {"EUR": 2}, {"users": {"ann": {"tags": []}}}
groups, totals = collections.defaultdict(list), collections.Counter()
numbers, letters = itertools.count(), (letter for letter in "abc")
options, recent = types.SimpleNamespace(retries=1), cachetools.LRUCache(5)
weights, generator = numpy.zeros(3), random.Random(1)
lock, local, append_item = threading.Lock(), threading.local(), items.append

class Registry:
    count, names, _instance = 0, [], None

    def __init__(self):
        self.size, self._rows = 0, {}

    def increment(self):
        self.size += 1

    def add_name(self):
        names = self.names
        names.append("ann")

    @property
    def rows(self):
        return self._rows

    @functools.cached_property
    def label(self):
        return "registry"

    @classmethod
    def get_instance(cls):
        if cls._instance is None:
            cls._instance = cls()
        return cls._instance

class Singleton:
    def __new__(cls, value):
        if not hasattr(cls, "instance"):
            cls.instance = super().__new__(cls)
        return cls.instance

    def __init__(self, value):
        self.value = value

@dataclasses.dataclass(slots=True)
class Point:
    x: int = 0

class Rows(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key.lower(), value)

registry, point, rows, singleton = Registry(), Point(), Rows(), Singleton(0)

def get_rates():
    return rates

def find_user():
    for user in nested["users"].values():
        return user

def load_table():
    global table
    table = {}
    table['a'] = 1

def add_to(target):
    target.append(1)

def remember(value, values=[]):
    values.append(value)

def create_counter():
    calls = 0
    def count_call():
        nonlocal calls
        calls += 1
    count_call.get_calls = lambda: calls
    return count_call

count_call = create_counter()

@functools.cache
def get_options():
    return {"retries": 1}

@functools.lru_cache
def get_label(owner):
    return 'label'

get_options(), Registry.get_instance()

def describe_state():
    return repr([
        count, is_ready, items, queue, seen, rates, nested, groups, totals, numbers, options,
        letters.gi_suspended, recent, weights, generator.getstate(), Registry.count, Registry.names,
        vars(registry), vars(Registry._instance), point, rows, singleton.value, len(sys.path),
        remember.__defaults__, vars(remember), count_call.get_calls(), get_options(),
        "debug" in vars(Registry), client == "ann",
    ])
"""

CHANGES = {
    "count": [
        "global count; count += 1",
        "global count; count = count if count > 1 else 5",
        "global count; del count",
        "import legacy; legacy.count = 2",
        "sys.modules[__name__].count = 2",
        "setattr(sys.modules[__name__], 'count', 2)",
    ],
    "*": ["globals()['count'] = 2"],
    "client": ["global client; client = 'ann'"],  # without a test, it is not lazy initialization
    "is_ready": ["global is_ready; is_ready = True"],
    "items": [
        "items.append(4)",
        "items.sort()",
        "items[:] = []",
        "del items[0]",
        "global items; items += [4]",
        "alias = items; alias += [4]",
        "alias = items; alias[0] = 9",
        "add_to(items)",
        "list.append(items, 4)",
        "add = items.append; add(4)",
        "heapq.heappush(items, 0)",
        "bisect.insort(items, 0)",
        "random.shuffle(items)",
        "[items.pop() for _ in 'ab']",
        "items.append(*[4])",
        "from legacy import items; items.clear()",
        "thread = threading.Thread(target=add_to, args=[items]); thread.start(); thread.join()",
    ],
    "append_item": ["append_item(4)"],
    "queue": ["queue.popleft()"],
    "seen": ["seen.add(2)", "alias = seen; alias |= {2}"],
    "rates": [
        "rates['USD'] = 3",
        "rates['EUR'] *= 2",
        "rates.update(USD=3)",
        "rates.setdefault('USD', 3)",
        "get_rates()['USD'] = 3",
        "get_rates().clear()",
        "alias = get_rates(); alias['USD'] = 3",
    ],
    "nested": [
        "nested['users']['ann']['tags'].append(1)",
        "nested['users']['ANN'.lower()]['age'] = 1",
        "for user in nested['users'].values(): user['age'] = 1",
        "nested.get('users')['bob'] = {}",
        "max(nested['users'].values(), key=len)['age'] = 1",
        "find_user()['age'] = 1",
    ],
    "groups": ["groups['new'].append(1)", "groups['new']"],
    "totals": ["totals['a'] += 1", "totals.update('a')"],
    "numbers": ["next(numbers)", "numbers.__next__()", "list(zip('ab', numbers))"],
    "letters": ["for _ in letters: pass", "first, *_ = letters", "''.join(letters)"],
    "options": ["options.retries = 2", "setattr(options, 'retries', 2)", "vars(options).clear()"],
    "recent": ["recent['a'] = 1", "recent.setdefault('a', 1)"],
    "weights": ["weights[0] = 1", "alias = weights; alias += 1", "weights.fill(1)"],
    "generator": ["generator.random()", "generator.choice('ab')"],
    "Registry.count": ["Registry.count += 1", "own = Registry(); type(own).count = 1"],
    "Registry.debug": ["Registry.debug = True"],
    "Registry.names": [
        "Registry().names.append(1)",
        "Registry().add_name()",
        "own = Registry(); add_to(own.names)",
    ],
    "Registry._instance": [
        "Registry.get_instance().size = 1",
        "Registry.get_instance().increment()",
    ],
    "Singleton.instance": ["Singleton(1)"],
    "registry": ["registry.increment()", "registry.rows['a'] = 1", "registry.__dict__['size'] = 1"],
    "point": ["point.x = 1", "object.__setattr__(point, 'x', 1)"],
    "rows": ["rows['A'] = 1"],
    "remember": ["remember(1)", "remember.calls = 1"],
    "count_call": ["count_call()"],
    "get_options": ["get_options()['retries'] = 2", "alias = get_options(); alias.clear()"],
    "path": ["sys.path.append('lib')"],
}
READS = [
    "exec('def f():\\n global n\\n n += 1\\nn = 1\\nf()', own := {}); return own['n']",
    "if table is None: load_table()\nreturn table",
    "return dict(groups)['A'.lower()] if groups else rates.setdefault(f'{'eur'.upper()}', 3)",
    "own = Registry(); get_label(own); own.increment(); return own.size",
    "return rates['EUR'] + sum(items) + len(groups) + totals['missing']",
    "copy = list(items); copy.append(1); copy.sort(); return copy",
    "copy = rates.copy(); copy['USD'] = 1; return copy",
    "copy = items[:]; copy[0] = 1; return copy",
    "copy = dict(nested); copy['users'] = 1; return copy",
    "result = rates.get('missing', []); result.append(1); return result",
    "total = count; total += 1; return total",
    "own = Registry(); own.increment(); own.rows['a'] = 1; return own.size",
    "own = iter(items); return next(own), list(own)",
    "own = type('Own', (), {}); own.size = 1; return own.size",
    "class Own: size = 0\nOwn.size += 1\nreturn Own.size",
    "own = create_counter(); own(); return own.get_calls()",
    "return rates.setdefault('EUR', 3), seen.add(1)",
    "return rates.pop('USD', None), seen.discard(2)",
    "global is_ready; is_ready = False",
    "global client\nif client is None:\n    client = Registry()\n    client.increment()\nreturn 1",
    "global client; client = client or Registry(); return 1",
    "global table\nif not table:\n    table = {}\n    for k in 'ab': table[k] = 1\nreturn table",
    "with lock: local.user = 'ann'; local.items = []; local.items.append(1); return local.items",
    "return registry.label, get_options()['retries'], Registry.get_instance().size",
    "logger = logging.getLogger('legacy'); logger.setLevel(10); logger.info('ok'); return 1",
    "return random.choice([1]), random.sample([1], 1), isinstance(numbers, int)",
]


def create_legacy_module(*bodies):
    functions = [
        f"def function{index}():\n{textwrap.indent(body, '    ')}\n"
        for index, body in enumerate(bodies)
    ]
    return create_module(MODULE + "".join(functions))


@pytest.mark.parametrize(
    ("variable", "body"), [(name, body) for name, bodies in CHANGES.items() for body in bodies]
)
def test_change_is_blocked_and_names_the_variable(create_flow, variable, body):
    flow, module = create_flow(), create_legacy_module(body)
    state = module.describe_state()
    flow.compare(lambda: None, module.function0)
    assert flow.line["outcome"] == "uncomparable"
    assert f".{variable}, which live code shares" in flow.line["reason"]
    assert flow.line["error_location"].startswith("legacy.py:")
    assert module.describe_state() == state


@pytest.mark.parametrize("body", READS)
@pytest.mark.parametrize("is_first", [False, True])
def test_code_that_changes_nothing_matches(create_flow, body, is_first):
    """With `is_first`, the shadow runs before live code has initialized anything."""
    flow, expected = create_flow(), create_legacy_module(body).function0()
    function = create_legacy_module(body).function0
    flow.compare((lambda: expected) if is_first else function, function)
    assert flow.outcomes == ["match"], flow.line
    assert function() == expected


def test_caller_gets_consecutive_numbers(create_flow):
    flow, module = create_flow(), create_legacy_module("global count; count += 1; return count")
    numbers = []
    for _ in range(3):
        numbers.append(flow.compare(module.function0, module.function0))
        assert flow.wait()
    assert (numbers, flow.outcomes) == ([1, 2, 3], ["uncomparable"] * 3)


@pytest.mark.parametrize(
    ("body", "shared"),
    [
        ("items.append(4)", "items"),
        ("add_to(nested['users']['ann']['tags'])", "nested"),
        ("registry.increment()", "Registry"),
        ("Registry.count += 1", "Registry"),
        ("global count; count += 1", "sys.modules[__name__]"),
        ("registry.increment()", "sys.modules[__name__]"),
    ],
)
def test_share_permits_a_change(create_flow, body, shared):
    module = create_legacy_module(body)
    flow, state = create_flow(share=[eval(shared, vars(module))]), module.describe_state()
    flow.compare(lambda: None, module.function0)
    assert flow.outcomes == ["match"], flow.line
    assert module.describe_state() != state


def test_declared_read_may_change_a_variable(create_flow):
    flow, module = create_flow(), create_legacy_module("return next(numbers)")
    get_number = effects.reads(module.function0)
    assert [flow.compare(get_number, get_number), flow.outcomes] == [0, ["match"]]
    flow.compare(lambda: 1, get_number)
    assert flow.outcomes == ["match", "match"]


def test_payload_names_the_variable_and_the_log_no_key(create_flow):
    flow = create_flow(encryption=NoopEncryptionService())
    module = create_legacy_module("globals()['4111' + str(1111)] = 1")
    flow.compare(lambda: None, module.function0)
    assert "41111111" not in json.dumps(flow.line)
    assert b"blocked: legacy.*" in base64.b64decode(flow.line["encrypted_values"])


def test_interrupted_initialization_is_undone(create_flow):
    body = (
        "global table\nif table is None:\n    table = {}\n    table['id'] = next(numbers)\nreturn 1"
    )
    flow, module = create_flow(), create_legacy_module(body)
    flow.compare(int, module.function0)
    assert flow.outcomes == ["uncomparable"]
    assert (module.table, module.function0(), module.table) == (None, 1, {"id": 0})


MEMOS = [
    "if 'USD' not in rates: rates['USD'] = {}\nreturn rates['USD']",
    "try: return rates['USD']\nexcept KeyError: rates['USD'] = {}\nreturn rates['USD']",
    "value = rates.get('USD')\nif value is None: value = rates['USD'] = {}\nreturn value",
    "return rates.setdefault('USD', {})",
    "if 1 not in registry._rows: registry._rows[1] = {}\nreturn registry._rows[1]",
    "global table\nif table is None: table = {}\nreturn table",
]


@pytest.mark.parametrize("body", MEMOS)
@pytest.mark.parametrize("live_call_count", [0, 2000])
def test_memo_cannot_hide_another_function(create_flow, body, live_call_count):
    flow, module = create_flow(), create_legacy_module(body.format(3), body.format(99))
    for candidate in (module.function0, module.function1, module.function0):
        for _ in range(live_call_count):
            module.function0()
        flow.compare(module.function0, candidate)
        assert flow.wait()
    assert flow.outcomes == ["match", "uncomparable", "match"]
    assert "may have hidden" in flow.comparisons[1].reason


def test_memo_in_a_shared_helper_cannot_hide_another_function(create_flow):
    module = create_module("""
        cache = {}

        def get_or_compute(key, compute):
            if key not in cache:
                cache[key] = compute()
            return cache[key]

        def get_price():
            return get_or_compute("tea", lambda: 2)

        def get_same_price():
            return get_or_compute("tea", lambda: 2)

        def get_wrong_price():
            return get_or_compute("tea", lambda: 3)
    """)
    flow = create_flow()
    for candidate in (module.get_same_price, module.get_wrong_price):
        flow.compare(module.get_price, candidate)
        assert flow.wait()
    assert flow.outcomes == ["match", "uncomparable"]


def test_cachetools_cache_of_both_functions_is_not_used(create_flow):
    module = create_module("""
        import cachetools
        cache = cachetools.LRUCache(5)

        @cachetools.cached(cache)
        def get_price(net):
            return net * 2

        @cachetools.cached(cache)
        def get_wrong_price(net):
            return net * 3
    """)
    flow = create_flow()
    flow.compare(module.get_price, module.get_wrong_price, 1)
    assert flow.outcomes == ["uncomparable"]


def test_equal_lazy_initialization_in_both_functions_matches(create_flow):
    body = "global client\nif client is None:\n    client = Registry()\nreturn {}"
    flow, module = create_flow(), create_legacy_module(body.format("2"), body.format("len('ab')"))
    flow.compare(module.function0, module.function1)
    assert flow.outcomes == ["match"]


def test_blocked_shadow_releases_a_lock_that_it_acquired(create_flow):
    body = "global count; lock.acquire(); count += 1; lock.release()"
    flow, module = create_flow(), create_legacy_module(body)
    flow.compare(module.function0, module.function0)
    assert (flow.outcomes, module.lock.locked()) == (["uncomparable"], False)


def test_finalizer_of_a_shadows_object_runs_in_the_shadow(create_flow):
    body = "class Job:\n def run(self): add_to([])\n def __del__(self): items.pop()\nJob().run()"
    flow, module = create_flow(), create_legacy_module(body)
    flow.compare(lambda: None, module.function0)
    assert (flow.outcomes, module.items) == (["uncomparable"], [3, 1, 2])


def test_row_of_a_large_table_is_guarded(create_flow):
    flow, module = create_flow(), create_legacy_module("row = table[49_999]; add_to(row)")
    module.table = {index: [] for index in range(50_000)}
    flow.compare(lambda: None, module.function0)
    assert (flow.outcomes, module.table[49_999]) == (["uncomparable"], [])


def test_guard_returns_after_live_code_has_turned_it_off(create_flow):
    flow, module = create_flow(), create_legacy_module("registry.increment()")
    for _ in range(3):
        flow.compare(module.function0, module.function0)
        assert flow.wait()
        for _ in range(1999):
            module.function0()
    assert (flow.outcomes, module.registry.size) == (["uncomparable"] * 3, 6000)


def test_guard_outlasts_a_profiler(create_flow):
    flow, module = create_flow(), create_legacy_module("global count; count += 1")
    for _ in range(3):
        flow.compare(lambda: None, module.function0)
        assert flow.wait()
        cProfile.Profile().runcall(module.function0)
    assert (flow.outcomes, module.count) == (["uncomparable"] * 3, 3)


def test_function_with_many_names_is_guarded(create_flow):
    reads = "".join(f"if is_ready: options.name{index}\n" for index in range(300))
    flow, module = create_flow(), create_legacy_module(reads + "options.retries = 2")
    flow.compare(lambda: None, module.function0)
    assert (flow.outcomes, module.options.retries) == (["uncomparable"], 1)


RESOURCE_CHANGES = [
    "jobs.put(1)",
    "jobs.empty() or jobs.get()",
    "ledger.write('sale')",
    "print('sale', file=ledger)",
    "json.dump([1], ledger)",
]
OUTPUT = ["print('total', count)", "sys.stdout.write('row')"]


@pytest.mark.parametrize("seed", range(60))
def test_process_ends_as_current_alone_would_leave_it(create_flow, tmp_path, capsys, seed):
    generator = random.Random(seed)
    changes = [body for bodies in CHANGES.values() for body in bodies]
    unrepeatable = (
        "del ",
        "sys.path",
        "random.",
        "items.pop",
        "popleft",
        "clear",
        "*_ =",
        "[0] = 9",
    )
    unrepeatable += ("client = 'ann'",)
    changes = [body for body in changes if not any(text in body for text in unrepeatable)]
    harmless = READS + OUTPUT
    bodies = [
        generator.choice(generator.choice([changes, RESOURCE_CHANGES, harmless, harmless]))
        for _ in range(4)
    ]
    calls = [(generator.sample(range(4), 2), generator.sample(range(4), 2)) for _ in range(4)]

    def run_program(flow):
        module = create_legacy_module(*bodies)
        exec("import json; from queue import Queue; jobs = Queue()", vars(module))

        def run_functions(indexes):
            for index in indexes:
                try:
                    vars(module)[f"function{index}"]()
                except Exception:  # a blocked shadow diverges even if it catches the error
                    continue

        with open(tmp_path / "ledger", "w") as module.ledger:
            for current, candidate in calls:
                flow.compare(
                    lambda a, _: run_functions(a), lambda _, b: run_functions(b), current, candidate
                )
                assert flow.wait()
        ledger = (tmp_path / "ledger").read_text()
        return module.describe_state(), module.jobs.qsize(), ledger, capsys.readouterr().out

    flow = create_flow()
    assert run_program(flow) == run_program(create_flow(0))
    for line in flow.get_events("comparison"):
        assert line["diverged"] or "error_type" not in line
    for (_, candidate), line in zip(calls, flow.get_events("comparison"), strict=True):
        if any(bodies[index] in ("jobs.put(1)", *RESOURCE_CHANGES[2:]) for index in candidate):
            assert line["diverged"]


COUNTER = """
import shadowflow
count = 0
def increment():
    global count
    {statement}
    count += 1
    return count
flow = shadowflow.ShadowFlow("f", 100)
"""


def test_guard_works_beside_coverage(tmp_path):
    source = COUNTER.format(statement="") + (
        "assert flow.compare(increment, increment) == 1 and flow.wait()\n"
        "assert (count, flow.stats.uncomparable) == (1, 1)\n"
    )
    (tmp_path / "script.py").write_text(source)
    for core in ("sysmon", "ctrace"):
        command = "import coverage.cmdline as c, sys; sys.exit(c.main(sys.argv[1:]))"
        run_python(command, "run", "script.py", env={"COVERAGE_CORE": core}, cwd=tmp_path)
        assert (
            run_python(command, "report", "--format=total", "script.py", cwd=tmp_path).stdout
            == "100\n"
        )


@pytest.mark.parametrize("backend", ["monitoring", "settrace"])
def test_debugger_can_stop_in_a_shadow(backend):
    statement = (
        f"if shadowflow.in_shadow(): pdb.Pdb(nosigint=True, backend={backend!r}).set_trace()"
    )
    process = run_python(
        "import io, pdb, sys; sys.stdin = io.StringIO('p count + 40\\nnext\\ncontinue\\n')"
        + COUNTER.format(statement=statement)
        + "from shadowflow.testing import run_suite\n"
        + "[comparison] = run_suite(flow, lambda _: increment(), lambda _: increment(), [0])\n"
        + "assert count == 1 and '__main__.count' in comparison.reason, comparison"
    )
    assert "(Pdb) 41" in process.stdout


def test_no_free_tool_id_drops_every_shadow():
    process = run_python(
        "import sys\nfor tool_id in range(6): sys.monitoring.use_tool_id(tool_id, 'other')"
        + COUNTER.format(statement="")
        + "assert flow.compare(increment, increment) == 1 and flow.wait()\n"
        + "assert (count, flow.stats.dropped) == (1, 1)"
    )
    assert "two free tool ids" in process.stderr


def test_application_code_runs_during_interpreter_shutdown():
    process = run_python("""
        import os, shadowflow
        class Session:
            def close(self):
                self.is_open = False
            def __del__(self, write=os.write):
                self.close()
                (lambda: write(1, b"closed"))()
        flow, session = shadowflow.ShadowFlow("f", 100), Session()
        flow.compare(int, lambda: session.close())
        assert flow.wait()
    """)
    assert process.stdout == "closed" and "Exception" not in process.stderr


def test_library_beside_its_metadata_is_not_guarded(create_flow, tmp_path, monkeypatch):
    (tmp_path / "vendored-1.0.dist-info").mkdir()
    (tmp_path / "vendored.py").write_text("cache = {}\ndef parse(): cache['key'] = object()")
    monkeypatch.syspath_prepend(tmp_path)
    flow, parse = create_flow(), __import__("vendored").parse
    flow.compare(parse, parse)
    assert flow.outcomes == ["match"]
