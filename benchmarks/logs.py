"""Times the diff of long texts, a payload at its limits, and `report`.

python benchmarks/logs.py [SECTION ...]
"""

import difflib
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness

from shadowflow._comparison import Outcome
from shadowflow._logs.payload import MAX_PAYLOAD_BYTES, Payload
from shadowflow._result import Result
from shadowflow._values.paths import mask_path
from shadowflow._values.tree import Change


def measure_cpu_ms(function, *args):
    """Return the minimum CPU time of up to three runs. No run starts after two seconds."""
    durations = []
    while len(durations) < 3 and sum(durations) < 2:
        before = time.thread_time()
        function(*args)
        durations.append(time.thread_time() - before)
    return min(durations) * 1000


def build_payload(changes):
    return Payload(Result(Outcome.MISMATCH, changes), mask_path, MAX_PAYLOAD_BYTES).to_json()


def generate_texts(size, get_edit_count, separator="\n"):
    rng = random.Random(size)
    old = [f"<td>{n}</td><td>{rng.getrandbits(100):028x}</td>" for n in range(size // 50)]
    new = list(old)
    for index in sorted(rng.sample(range(len(old)), get_edit_count(len(old))), reverse=True):
        new[index : index + 1] = rng.choice([[], [old[index] + "!"], [old[index], "<hr>"]])
    return separator.join(old), separator.join(new)


def benchmark_texts():
    """A full payload for two texts, compared with `difflib.unified_diff`."""
    scenarios = {
        "5 changes": (lambda line_count: 5, "\n"),
        "1% of the lines": (lambda line_count: line_count // 100, "\n"),
        "20% of the lines": (lambda line_count: line_count // 5, "\n"),
        "one line": (lambda line_count: 5, " "),
    }
    for name, scenario in scenarios.items():
        a, b = generate_texts(10**6, *scenario)
        measured = measure_cpu_ms(build_payload, [Change((), a, b)])
        baseline = measure_cpu_ms(
            lambda a, b: "\n".join(difflib.unified_diff(a.split("\n"), b.split("\n"))), a, b
        )
        large_input_ms = measure_cpu_ms(
            build_payload, [Change((), *generate_texts(10**7, *scenario))]
        )
        print(
            f"  1 MB, {name:<18}{measured:>8.2f} ms; difflib {baseline:>8.2f} ms, "
            f"{baseline / measured:>5.1f}x; 10 MB costs {large_input_ms / measured:.1f}x"
        )


def benchmark_changes():
    """A payload for many changes."""
    for count in 1, 100, 10**4, 10**6:
        changes = [Change(("rows", n, "price"), n, -n) for n in range(count)]
        print(f"  {count:>9,} changes {measure_cpu_ms(build_payload, changes):>8.2f} ms")


def measure_child_seconds(*command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *command], check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def benchmark_report():
    """CPU time of `report` for 500,000 comparisons, compared with `json.loads` per line."""
    rng = random.Random(1)
    lines = [harness.build_log_line(rng, n) for n in range(500_000)]
    log_builders = {
        "in Docker's JSON": lambda: "".join(json.dumps({"log": x}) + "\n" for x in lines),
        "JSON lines": lambda: "".join(lines),
        "with a logging prefix": lambda: "".join(f"INFO:shadowflow:{x}" for x in lines),
        "a CloudWatch export": lambda: json.dumps({"events": [{"message": x} for x in lines]}),
    }
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "log")
        log.write_text("".join(lines))
        baseline = measure_child_seconds(
            "-c", f"import json\nfor x in open({str(log)!r}): json.loads(x)"
        )
        for name, build_log in log_builders.items():
            log.write_text(build_log())
            measured = measure_child_seconds("-m", "shadowflow", "report", log)
            print(
                f"  {name:<24}{measured:>6.2f} s; json.loads {baseline:.2f} s, "
                f"{baseline / measured:.2f}x"
            )


if __name__ == "__main__":
    print(harness.describe_machine())
    for benchmark in (benchmark_texts, benchmark_changes, benchmark_report):
        section = benchmark.__name__.removeprefix("benchmark_")
        if section in sys.argv[1:] or len(sys.argv) == 1:
            print(f"\n{section}: {benchmark.__doc__}")
            benchmark()
