"""What a snapshot costs the caller, and what the overlay adds to a read. On PostgreSQL.

Each figure is a median of wall times.
"""

import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import psycopg
from harness import create_flow, describe_machine

from shadowflow import effects

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from databases import run_postgresql

ROUND_COUNT = 300
SCHEMA = """
CREATE TABLE item (id int PRIMARY KEY, name text, stock int);
INSERT INTO item SELECT n, 'item ' || n, 0 FROM generate_series(1, 1000000) n; ANALYZE item
"""


def add_stock(db):
    db.execute("UPDATE item SET stock = stock + 1 WHERE id = 7")


def add_stock_differently(db):
    db.execute("UPDATE item SET stock = 1 + stock WHERE id = 7")


def time_call(function, *args):
    start_time = time.perf_counter()
    function(*args)
    return time.perf_counter() - start_time


def time_reads(durations, db):
    def read_item(key):
        db.execute("SELECT * FROM item WHERE id = %s", [key], prepare=False).fetchall()

    durations += [time_call(read_item, key * 3001) for key in range(ROUND_COUNT)]


def measure_pinning(pinning_flow):
    durations = {pinning_flow: [], create_flow(): []}
    for _ in range(ROUND_COUNT):
        for flow, times in durations.items():
            times.append(time_call(flow.compare, int, int))
            flow.wait()
    with_pin, without_pin = map(median, durations.values())
    print(f"pinning adds {(with_pin - without_pin) * 1000:.3f} ms to the caller")


def measure_confirmations(flow, db):
    """The write is the call's first statement, and commits at once."""
    match_count = flow.stats.match
    for _ in range(ROUND_COUNT):
        flow.compare(add_stock, add_stock_differently, db)
        flow.wait()
    print(f"confirmed in time: {flow.stats.match - match_count} of {ROUND_COUNT}")


def measure_reads(flow, db):
    direct, real, overlay = [], [], []
    time_reads(direct, db)
    flow.compare(lambda _: None, partial(time_reads, real), db)
    flow.wait()
    match_count = flow.stats.match
    while flow.stats.match == match_count:  # until a pin is confirmed
        overlay.clear()
        flow.compare(add_stock, lambda db: add_stock_differently(db) or time_reads(overlay, db), db)
        flow.wait()
    for name, times in ("live", direct), ("a shadow's real", real), ("the overlay's", overlay):
        print(f"{name} read by key: {median(times) * 1000:.3f} ms")


def main():
    print(describe_machine())
    with run_postgresql() as url:
        connect = effects.database(psycopg.connect)
        with connect(url.replace("+psycopg", ""), autocommit=True) as db:
            db.execute(SCHEMA)
            flow = create_flow(share=[list], timeout=30)
            flow.compare(add_stock, add_stock_differently, db)
            flow.wait()
            measure_pinning(flow)
            measure_confirmations(flow, db)
            measure_reads(flow, db)


if __name__ == "__main__":
    main()
