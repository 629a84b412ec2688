"""Two large tables, compared with `pandas.testing.assert_frame_equal` and datacompy.

python benchmarks/tables.py [ROWS ...]

Each tool is given two tables that differ in one cell, and must identify it. The times are the CPU
milliseconds of the whole process, since polars uses threads. shadowflow's is a whole call:
both snapshots, the diff and the log line.
"""

import logging
import sys
import time
from contextlib import suppress

import datacompy
import harness
import numpy as np
import pandas as pd
import polars as pl

_tables = []


def create_orders(row_count):
    generator = np.random.default_rng(row_count)
    return pd.DataFrame(
        {
            "id": np.arange(row_count),
            "price": generator.random(row_count),
            "quantity": generator.integers(0, 9, row_count),
            "city": [f"Town {n}" for n in generator.integers(0, 5000, row_count)],
            "placed_at": pd.to_datetime(generator.integers(0, 10**9, row_count), unit="s"),
        }
    )


def compare_with_shadowflow(current, candidate, **rules):
    comparisons = []
    flow = harness.create_flow(hooks=[comparisons.append], **rules)
    _tables[:] = current, candidate  # a closure's variables would be copied
    flow.compare(lambda: _tables[0], lambda: _tables[1])
    flow.wait()
    assert comparisons[0].paths == (f"$[{len(current) // 2}].price",), comparisons


def compare_with_pandas(current, candidate):
    with suppress(AssertionError):
        pd.testing.assert_frame_equal(current, candidate, check_exact=True)
        sys.exit("pandas found no difference")


def compare_with_datacompy(current, candidate):
    tool = datacompy.PandasCompare if isinstance(current, pd.DataFrame) else datacompy.PolarsCompare
    assert len(tool(current, candidate, join_columns="id").all_mismatch()) == 1


def measure_milliseconds(function, *tables, **rules):
    times = []
    for _ in range(3):
        start = time.process_time()
        function(*tables, **rules)
        times.append(time.process_time() - start)
    return min(times) * 1000


def main(sizes):
    logging.disable(logging.INFO)
    print(harness.describe_machine())
    print(f"{'':<17}{'rows':>10}{'shadowflow':>11}{'pandas':>9}{'datacompy':>11}{'ratio':>8}")
    for row_count in sizes:
        current, candidate = create_orders(row_count), create_orders(row_count)
        candidate.loc[row_count // 2, "price"] = -1.0
        shuffled = candidate.sample(frac=1, random_state=1).reset_index(drop=True)
        keyed = {"keyed": {"$": "id"}}
        for name, tables, rules in [
            ("pandas", (current, candidate), {}),
            ("pandas, shuffled", (current, shuffled), keyed),
            ("polars", tuple(map(pl.from_pandas, (current, candidate))), {}),
            ("polars, shuffled", tuple(map(pl.from_pandas, (current, shuffled))), keyed),
        ]:
            shadowflow_ms = measure_milliseconds(compare_with_shadowflow, *tables, **rules)
            datacompy_ms = measure_milliseconds(compare_with_datacompy, *tables)
            pandas_ms = (
                measure_milliseconds(compare_with_pandas, *tables) if name == "pandas" else np.nan
            )
            ratio = np.fmin(pandas_ms, datacompy_ms) / shadowflow_ms
            times = f"{shadowflow_ms:>11.1f}{pandas_ms:>9.1f}{datacompy_ms:>11.1f}"
            print(f"{name:<17}{row_count:>10,}{times}{ratio:>7.1f}x")


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or [100_000, 1_000_000])
