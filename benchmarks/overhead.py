"""A shadow's overhead, compared with `laboratory` and a minimal baseline.

python benchmarks/overhead.py [--burst CALLS] [FILE.json ...]
"""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean

import harness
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


def benchmark_unsampled_call():
    def current():
        return 1

    # This percentage samples no call, but takes the same code path as any other.
    flow, disabled = create_flow(1e-9), Laboratory(enabled=False)
    baseline, measured, reference = measure_best_times(
        lambda: current(),
        lambda: flow.compare(current, current),
        lambda: disabled.compare(current, current),
        seconds=2,
    )
    print(f"Added to an unsampled call: {(measured - baseline) * 1000:.0f} ns;", end=" ")
    print(f"laboratory, disabled: {(reference - baseline) * 1000:.0f} ns", end=" ")
    print(f"({(reference - baseline) / (measured - baseline):.1f}x)\n")


def generate_results(files):
    for size in (200, 10_000, 100_000, 1_000_000, 2_000_000):
        yield "plain", create_orders(size)
        yield "rich", create_orders(size, has_rich_types=True)
    for path in files:
        yield path.stem[:20], json.loads(path.read_bytes())


def benchmark_sampled_calls(files, burst_size):
    print("CPU µs for one sampled call: shadowflow / baseline (ratio). laboratory runs inline.")
    columns = ("caller's thread", "whole match", "whole mismatch")
    print(f"{'result':<21}{'bytes':>9}", *(f"{name:>25}" for name in columns), " laboratory")
    ratios = []
    for name, result in generate_results(files):
        size = len(json.dumps(result, default=str))
        flow = create_flow()
        tools = flow, Baseline(), Laboratory()
        match_times, mismatch_times = (
            measure_cpu_per_call(
                tools, *create_functions(result, candidate_result), burst_size=burst_size
            )
            for candidate_result in (rebuild_value(result), harness.change_one_leaf(result))
        )
        assert flow.stats.match + flow.stats.mismatch == flow.stats.sampled > flow.stats.match > 0
        pairs = [
            (match_times[0][0], match_times[1][0]),
            (match_times[0][1], match_times[1][1]),
            (mismatch_times[0][1], mismatch_times[1][1]),
        ]
        cells = [
            f"{measured:.0f} / {baseline:.0f} ({baseline / measured:.1f}x)"
            for measured, baseline in pairs
        ]
        print(
            f"{name:<21}{size:>9,}",
            *(f"{cell:>25}" for cell in cells),
            f"{match_times[2][1]:>11.0f}",
        )
        if size > 9500:
            ratios.append([baseline / measured for measured, baseline in pairs])
    means = [f"{geometric_mean(column):.1f}x" for column in zip(*ratios, strict=True)]
    print(f"{'geometric mean, 10 KB and up':<30}", *(f"{mean:>25}" for mean in means))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="*", type=Path, help="JSON files to use as results too")
    parser.add_argument("--burst", type=int, default=1, help="calls between waits")
    options = parser.parse_args()
    print(harness.describe_machine())
    benchmark_unsampled_call()
    benchmark_sampled_calls(options.files, options.burst)
