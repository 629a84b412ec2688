"""The accuracy of verdicts on rewrites of database code, on PostgreSQL and SQLite in WAL mode.

Each rewrite in `lending` has a correct and an incorrect candidate. These labels are
model-labelled, and an oracle checks each one by running the functions alone.

- A false alarm is a correct candidate whose last call is not a `match`.
- A false match is an incorrect candidate with a `match` in any call.
- A changed state is a candidate with a call whose result or rows differ from `current`'s alone.

The exit status is 1 if there is a false match or a changed state.
"""

import argparse
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import create_flow, describe_machine

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from databases import run_postgresql
from lending import dbapi_rewrites, django_rewrites, sqlalchemy_rewrites
from lending.database import Database

CALL_COUNT = 3  # A flow pins snapshots only after a call has needed one.
REWRITES = [
    *django_rewrites.DjangoRewrite.__subclasses__(),
    *sqlalchemy_rewrites.SqlalchemyRewrite.__subclasses__(),
    *dbapi_rewrites.DbapiRewrite.__subclasses__(),
]


def run_function(database, rewrite, function):
    """Call `function` on the seed rows. Return the `repr` of its result, and the final rows."""
    database.reset_rows()
    return repr(rewrite.call_function(database, function)), database.read_rows()


def compare_candidate(database, rewrite):
    """Return the comparison that decides the verdict, and the set of errors in that verdict."""
    expected = run_function(database, rewrite, rewrite.run_current)
    actual = run_function(database, rewrite, rewrite.run_candidate)
    assert (actual != expected) == rewrite.has_defect, f"{rewrite} is mislabelled: {actual}"

    comparisons, errors = [], set()
    flow = create_flow(hooks=[comparisons.append])
    compare = partial(flow.compare, rewrite.run_current, rewrite.run_candidate)
    for _ in range(CALL_COUNT):
        database.reset_rows()
        result = repr(rewrite.call_function(database, compare))
        assert flow.wait(30), f"{rewrite}: the shadow did not finish"
        if (result, database.read_rows()) != expected:
            errors.add("changed state")
    assert len(comparisons) == CALL_COUNT, f"{rewrite}: {flow.stats}"

    matches = [comparison for comparison in comparisons if comparison.outcome == "match"]
    if rewrite.has_defect and matches:
        return matches[0], errors | {"false match"}
    if not rewrite.has_defect and comparisons[-1].outcome != "match":
        errors.add("false alarm")
    return comparisons[-1], errors


def measure_database(url, rewrite_classes, *, is_verbose):
    """Print the error counts for the database at `url`. Return whether a guarantee was violated."""
    counts = Counter()
    with Database(url) as database:
        for rewrite_class in rewrite_classes:
            for rewrite in rewrite_class(has_defect=False), rewrite_class(has_defect=True):
                comparison, errors = compare_candidate(database, rewrite)
                counts.update(errors)
                if is_verbose:
                    label = ", ".join(sorted(errors)).upper() or "ok"
                    details = [*comparison.paths[:3], *comparison.warnings, comparison.reason]
                    print(f"{label:12} {rewrite}: {comparison.outcome}", *filter(None, details))
    print(
        f"{database.engine.name:12} false alarms {counts['false alarm']}/{len(rewrite_classes)},",
        f"false matches {counts['false match']}/{len(rewrite_classes)},",
        f"changed states {counts['changed state']}/{2 * len(rewrite_classes)}",
    )
    return bool(counts["false match"] or counts["changed state"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="the class names of rewrites; by default, all")
    parser.add_argument("--verbose", action="store_true", help="print each verdict and its reason")
    options = parser.parse_args()
    classes_by_name = {rewrite_class.__name__: rewrite_class for rewrite_class in REWRITES}
    if unknown_names := set(options.names) - classes_by_name.keys():
        parser.error(f"unknown rewrites: {', '.join(sorted(unknown_names))}")
    rewrite_classes = [classes_by_name[name] for name in options.names] or REWRITES

    print(describe_machine())
    with run_postgresql() as postgresql_url, TemporaryDirectory() as directory:
        violations = [
            measure_database(url, rewrite_classes, is_verbose=options.verbose)
            for url in (postgresql_url, f"sqlite:///{directory}/lending.db")
        ]
    return int(any(violations))


if __name__ == "__main__":
    sys.exit(main())
