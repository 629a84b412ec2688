"""`shadowflow replay`."""

import json
import multiprocessing
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout
from functools import partial
from itertools import batched, groupby, islice
from operator import attrgetter
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from .._experiment.corpus_files import CorpusError, EncryptedRecord, ProblemReporter, scan_corpus
from .._terminal import CommandError, print_error
from ._console import create_progress, format_percent, format_title
from ._keys import load_key_file
from ._replayer import BatchResult, CaseReplayer
from ._report import ReportBuilder, output_report, validate_output_path

_BATCH_SIZE = 20
_MAX_PENDING_EVENTS = 5000

_worker_replayers: list[CaseReplayer] = []  # at most one, in a process of `--jobs`


def _replay_in_worker(
    options: Namespace, public_key: bytes | None, batch: Sequence[EncryptedRecord]
) -> BatchResult:
    if not _worker_replayers:  # not in a pool initializer, whose exception would be lost
        sys.stdout = sys.stderr
        _worker_replayers.append(CaseReplayer(options, public_key))
    return _worker_replayers[0].replay_batch(batch)


def _replay_records(
    options: Namespace, public_key: bytes | None, records: Iterable[EncryptedRecord]
) -> Iterator[BatchResult]:
    batches = (
        batch
        for _, file_records in groupby(records, attrgetter("file"))
        for batch in batched(file_records, _BATCH_SIZE, strict=False)
    )
    if options.jobs == 1:
        yield from map(CaseReplayer(options, public_key).replay_batch, batches)
        return
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        replay_batch = partial(_replay_in_worker, options, public_key)
        yield from pool.map(replay_batch, batches, buffersize=4 * options.jobs)


def _scan_shard(
    options: Namespace, keys: list[RSAPrivateKey], report_problem: ProblemReporter
) -> Iterator[EncryptedRecord]:
    shard_number, shard_count = options.shard
    records = scan_corpus(Path(options.corpus), keys, report_problem)
    return islice(records, shard_number - 1, None, shard_count)


def _replay_corpus(options: Namespace, keys: list[RSAPrivateKey]) -> ReportBuilder:
    # The first pass also finds a wrong key before any case is replayed.
    case_count = sum(1 for _ in _scan_shard(options, keys, print_error))
    records = islice(_scan_shard(options, keys, lambda _: None), case_count)
    builder = ReportBuilder([], options.suggest, _MAX_PENDING_EVENTS)
    public_key = log_file = None
    with ExitStack() as stack:
        if options.log:
            public_key = keys[0].public_key().public_bytes(Encoding.PEM, PublicFormat.PKCS1)
            log_file = stack.enter_context(open(options.log, "w", encoding="utf-8"))
        progress = stack.enter_context(create_progress())
        task_id = progress.add_task("Replaying", total=case_count)
        stack.enter_context(redirect_stdout(sys.stderr))  # the application may print
        for result in _replay_records(options, public_key, records):
            for problem in result.problems:
                print_error(problem)
            if log_file:
                log_file.writelines(json.dumps(event) + "\n" for _, event in result.events)
            builder.add_batch(result.file, result.events)
            progress.advance(task_id, result.case_count)
    return builder


def run_replay(options: Namespace) -> int:
    if not (options.app or options.function):
        raise CommandError("give --app MODULE:NAME for requests, or --function MODULE:NAME")
    if options.log and not options.key:
        raise CommandError("--log needs --key, to encrypt the values")
    for option, path in ("--html", options.html), ("--log", options.log):
        validate_output_path(option, path, [*options.key, *Path(options.corpus).rglob("*.corpus")])
    try:
        builder = _replay_corpus(options, list(map(load_key_file, options.key)))
    except CorpusError as error:
        raise CommandError(str(error)) from None
    except BrokenProcessPool:
        raise CommandError("a process of --jobs crashed or was killed") from None
    is_filtered = options.flow or options.milestone or options.shard != (1, 1)
    source = "in the selected part of" if is_filtered else "in"
    summaries = output_report(options, builder, f"{source} {options.corpus}")
    failures = [summary for summary in summaries if summary["diff_rate"] > options.fail_above]
    for summary in failures:
        rate, limit = format_percent(summary["diff_rate"]), format_percent(options.fail_above)
        print_error(f"{format_title(summary)}: diff rate {rate} is above {limit}")
    return 1 if failures else 0
