"""The caller's CPU overhead of recording SQL, under Django on PostgreSQL.

The results are one function's median CPU times: called directly, unsampled and sampled.
"""

import sys
import time
from pathlib import Path
from statistics import median

from harness import create_flow, describe_machine

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from apps.django_site import Sale, User, close_database, use_database
from databases import run_postgresql

ROUND_COUNT = 40


def run_many_statements():
    for total in range(12):
        sale = Sale.objects.create(total=total, user=User.objects.get())
        Sale.objects.filter(pk=sale.pk).update(total=0)
        Sale.objects.get(pk=sale.pk)


def fetch_many_rows():
    return len(User.objects.raw("select auth_user.* from auth_user, generate_series(1, 2000)"))


def main():
    print(describe_machine())
    with run_postgresql() as url:
        use_database(url)
        flows = {"unsampled": create_flow(0), "sampled": create_flow(100)}
        for function in run_many_statements, fetch_many_rows:
            times = {name: [] for name in ("plain", *flows)}
            for _ in range(ROUND_COUNT):
                for name, durations in times.items():
                    start = time.thread_time()
                    flows[name].compare(function, function) if name in flows else function()
                    durations.append(time.thread_time() - start)
                    assert flows["sampled"].wait()
            baseline = median(times.pop("plain"))
            ratios = [
                f"{name} {median(durations) / baseline:.3f}x" for name, durations in times.items()
            ]
            print(f"{function.__name__:20} {baseline * 1000:6.2f} ms ", *ratios)
        assert flows["sampled"].stats.match == 2 * ROUND_COUNT, flows["sampled"].stats
        close_database()


if __name__ == "__main__":
    main()
