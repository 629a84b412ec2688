"""`ShadowFlow`: validates its options, and starts an `Experiment` for each sampled call."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from os import PathLike
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from ._comparison import Comparison, EventName, Side, Stats
from ._context import get_context
from ._errors import contain_error
from ._experiment.corpus import create_corpus
from ._experiment.experiment import Experiment
from ._experiment.options import Options
from ._experiment.recording_job import RecordingJob
from ._logs.events import FlowLogger
from ._logs.masking import Masker
from ._recording.allowlist import Allowlist
from ._recording.nondeterminism import RANDOM_CHANNEL
from ._runtime.lifecycle import EXIT_GRACE_SECONDS, get_dispatcher
from ._runtime.scheduler import InlineScheduler, Scheduler
from ._sampler import Percentage, Sampler
from ._settings import Collector, captures, settings
from ._validation import (
    require_type,
    validate_flags,
    validate_functions,
    validate_integer,
    validate_label,
    validate_list,
    validate_seconds,
    validate_service,
)
from ._values.rules import Rules
from .integrations.loader import loader

if TYPE_CHECKING:
    from .encryption import EncryptionService


class ShadowFlow:
    """One migration: runs a candidate beside the current code, and logs where they differ.

    Args:
        name: Names the flow in logs, as `instance`.
        percentage: The percentage of calls to shadow, 0 to 100, or a function that returns it.
        serve: The percentage of calls that the candidate serves, with `current` as the shadow.
        timeout: How long a candidate may take. None for no limit.
        max_concurrent: Sampled calls past this many running shadows are dropped.
        encryption: Encrypts the differing values. Without it, no values are logged.
        plaintext_paths: Whether paths are logged unencrypted. By default, only without encryption.
        logger: A structlog logger or a `logging.Logger`.
        milestone: A label for this version of the candidate.
        hooks: Each is called with every `Comparison`, off the caller's thread.
        share: The classes, objects and modules that a shadow gets as they are, and may change.
        allow: The URL prefixes, addresses, programs and directories that a shadow may really reach.
        ignore: Patterns of the paths whose differences are ignored.
        unordered: Patterns of the lists whose order does not matter.
        keyed: Patterns of lists, each with the field that pairs its rows.
        rel_tol: As in `math.isclose`. It never applies between two integers.
        abs_tol: As in `math.isclose`. It never applies between two integers.
        compare_classes: False compares objects by their fields alone.
        normalize: Turns a copy of each result into what is compared. Or it maps patterns to
            functions, which run in the shadow on those parts of the results and the writes.
        compare_errors: Also shadow the calls where `current` raises. HTTP errors always are.
        compare_iterators: Compare what an iterator yields to the caller. A response always is.
        recheck: On a mismatch run `current` again, and treat what it does not reproduce as noise.
        capture_inputs: Put the arguments of a divergence in the encrypted payload.
        forward_logs: Pass a shadow's log records to the application's handlers, unencrypted.
        corpus: A directory in which sampled calls are stored, encrypted, for replay.
        corpus_max_bytes: Calls are no longer stored once that directory has this size.
    """

    def __init__(
        self,
        name: str,
        percentage: Percentage,
        *,
        serve: Percentage = 0,
        timeout: float | timedelta | None = 10.0,
        max_concurrent: int = 100,
        encryption: EncryptionService | None = None,
        plaintext_paths: bool | None = None,
        logger: Any = None,
        milestone: str | None = None,
        hooks: Iterable[Callable[[Comparison], object]] = (),
        share: Iterable[object] = (),
        allow: Iterable[str | PathLike[str]] = (),
        ignore: Iterable[str] = (),
        unordered: Iterable[str] = (),
        keyed: Mapping[str, str] | None = None,
        rel_tol: float | Decimal | None = None,
        abs_tol: float | Decimal | None = None,
        compare_classes: bool = True,
        normalize: Callable[[Any], object] | Mapping[str, Callable[[Any], object]] | None = None,
        compare_errors: bool = False,
        compare_iterators: bool = False,
        recheck: bool = False,
        capture_inputs: bool = False,
        forward_logs: bool = False,
        corpus: str | PathLike[str] | None = None,
        corpus_max_bytes: int = 2**30,
    ) -> None:
        validate_label("name", name)
        if milestone is not None:
            validate_label("milestone", milestone)
        is_encrypted = encryption is not None
        trusts_keys = plaintext_paths is True
        plaintext_paths = not is_encrypted if plaintext_paths is None else plaintext_paths
        validate_flags(
            plaintext_paths=plaintext_paths,
            compare_classes=compare_classes,
            compare_errors=compare_errors,
            compare_iterators=compare_iterators,
            recheck=recheck,
            capture_inputs=capture_inputs,
            forward_logs=forward_logs,
        )
        validate_service("encryption", encryption, "an EncryptionService", ["encrypt"])
        validate_service("logger", logger, "a structlog or logging logger", ["info", "error"])
        normalizers = normalize if isinstance(normalize, Mapping) else None
        is_valid = normalize is None or normalizers is not None or callable(normalize)
        require_type(is_valid, "normalize", "a function, or patterns and functions", normalize)
        if capture_inputs and not is_encrypted:
            raise ValueError(
                "capture_inputs needs encryption: arguments are never logged unencrypted"
            )
        data_rules: dict[str, Any] = {
            "ignore": validate_list("ignore", ignore, "a list of patterns"),
            "unordered": validate_list("unordered", unordered, "a list of patterns"),
            "keyed": keyed,
            "rel_tol": rel_tol,
            "abs_tol": abs_tol,
            "compare_classes": compare_classes,
        }
        rules = Rules(**data_rules, normalize=normalizers)
        data_rules |= {"compare_errors": compare_errors, "compare_iterators": compare_iterators}
        header: dict[str, Any] = {"flow": name, "milestone": milestone, "rules": data_rules}
        header["has_normalize"] = bool(normalize)
        self._options = Options(
            rules=rules,
            normalize=None if isinstance(normalize, Mapping) else normalize,
            compare_errors=compare_errors,
            compare_iterators=compare_iterators,
            recheck=recheck,
            capture_inputs=capture_inputs,
            forward_logs=forward_logs,
            share=validate_list("share", share, "a list of classes and objects"),
            allowlist=Allowlist(
                validate_list("allow", allow, "a list of URLs, addresses and paths")
            ),
            timeout=math.inf
            if timeout is None
            else validate_seconds("timeout", timeout, math.ulp(0)),
            logger=FlowLogger(
                name,
                milestone,
                logger,
                encryption,
                plaintext_paths,
                Masker(rules, trusts_keys=trusts_keys),
            ),
            hooks=validate_functions("hooks", hooks),
            keeps_messages=is_encrypted,
            corpus=create_corpus(corpus, corpus_max_bytes, encryption, header),
        )
        self._capacity = validate_integer("max_concurrent", max_concurrent, 1)
        self._serve_sampler = Sampler("serve", serve)
        self.percentage = percentage
        self._scheduler: Scheduler | None = None
        if settings.enabled:
            loader.install_all()

    @property
    def name(self) -> str:
        return self._options.logger.flow

    @property
    def percentage(self) -> Percentage:
        """The percentage of calls that are shadowed. It can be assigned at any time."""
        return self._sampler.percentage

    @percentage.setter
    def percentage(self, value: Percentage) -> None:
        self._sampler = Sampler("percentage", value, can_skip=not self.serve)

    @property
    def serve(self) -> Percentage:
        """The percentage of calls that the candidate serves. It can be assigned at any time."""
        return self._serve_sampler.percentage

    @serve.setter
    def serve(self, value: Percentage) -> None:
        self._serve_sampler = Sampler("serve", value)
        self.percentage = self.percentage

    @property
    def corpus(self) -> Path | None:
        """The directory in which sampled calls are stored."""
        return corpus.writer.directory if (corpus := self._options.corpus) else None

    @property
    def stats(self) -> Stats:
        """This process's counts so far."""
        return self._get_scheduler().get_stats()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the options, and starts with no shadows and no counts."""
        return {**vars(self), "_scheduler": None}

    def __repr__(self) -> str:
        return f"<ShadowFlow {self.name!r}>"

    def compare[**P, R](
        self,
        current: Callable[P, R],
        candidate: Callable[P, object],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Return what `current` returns, or raise what it raises.

        On a sample of calls, `candidate` then runs in the background with copies of the arguments.
        On the `serve` percentage of calls, the two swap roles.
        """
        sampler = self._sampler
        if sampler.skip_count > 0 and not captures:
            sampler.skip_count -= 1
            # Passing on an empty `**kwargs` would double the cost of an unsampled call.
            return current(*args, **kwargs) if kwargs else current(*args)  # type: ignore[call-arg]
        return self._dispatch_call((current, candidate), args, kwargs)  # type: ignore[no-any-return]

    def record_call[**P, R](
        self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Return what `function` returns. A sample of the calls is stored in the flow's corpus."""
        if self._options.corpus is None:
            raise ValueError("record_call needs a flow with corpus=<directory>")
        job, sampler = None, self._sampler
        if sampler.skip_count > 0:
            sampler.skip_count -= 1
            return function(*args, **kwargs)
        try:
            percentage = settings.enabled and sampler.sample_call()
            if percentage and not get_context().is_background:
                job = self._create_experiment(
                    RecordingJob, (function, function), "current", percentage, ()
                )
        except BaseException as error:
            contain_error(
                error, functools.partial(self._report_failure, EventName.PERCENTAGE_FAILED)
            )
        return job.serve(args, kwargs) if job else function(*args, **kwargs)

    def shadow[**P, R](
        self, candidate: Callable[..., object]
    ) -> Callable[[Callable[P, R]], Callable[P, R]]:
        """Decorate the current function or method, so that each call goes through `compare`."""
        require_type(callable(candidate), "shadow", "the candidate function", candidate)

        def decorate(current: Callable[P, R]) -> Callable[P, R]:
            if any(map(inspect.iscoroutinefunction, (current, candidate))):
                raise TypeError("shadow takes synchronous functions, not coroutine functions")

            @functools.wraps(current)
            def shadowed(*args: P.args, **kwargs: P.kwargs) -> R:
                # Calling `compare` from here would double the cost of an unsampled call.
                sampler = self._sampler
                if sampler.skip_count > 0 and not captures:
                    sampler.skip_count -= 1
                    return current(*args, **kwargs)
                return self._dispatch_call((current, candidate), args, kwargs)  # type: ignore[no-any-return]

            return shadowed

        return decorate

    def wait(self, timeout: float | timedelta | None = None) -> bool:
        """Wait until every shadow admitted so far is logged. False if `timeout` came first.

        At exit, the flow's own timeout bounds the wait. Inside a shadow it returns False at once.
        """
        seconds = math.inf if timeout is None else validate_seconds("timeout", timeout, -math.inf)
        if get_context().is_background:
            return False
        scheduler, deadline = self._get_scheduler(), monotonic() + seconds
        if (exit_time := scheduler.dispatcher.exit_start_time) is not None:
            limit = (
                self._options.timeout if self._options.timeout < math.inf else settings.exit_drain
            )
            deadline = min(deadline, max(exit_time + limit, monotonic()) + EXIT_GRACE_SECONDS)
        try:
            return scheduler.wait(deadline)
        except BaseException as error:
            scheduler.recover(error)
            raise

    def _dispatch_call(
        self,
        functions: tuple[Callable[..., Any], Callable[..., Any]],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        collectors: Sequence[Collector] = (),
    ) -> Any:
        """Choose the serving side, and whether to sample. A percentage that raises counts as 0."""
        side: Side = "current"
        experiment = None
        try:
            if self._serve_sampler.percentage and self._is_served_by_candidate():
                side = "candidate"
        except BaseException as error:
            contain_error(error, functools.partial(self._report_failure, EventName.SERVE_FAILED))
        try:
            if captures:
                capturing = [collect for flows, collect in captures if not flows or self in flows]
                collectors = [*collectors, *capturing]
            percentage = 100 if collectors else settings.enabled and self._sampler.sample_call()
            if percentage and not get_context().is_background:
                experiment = self._create_experiment(
                    Experiment, functions, side, percentage, collectors
                )
        except BaseException as error:
            contain_error(
                error, functools.partial(self._report_failure, EventName.PERCENTAGE_FAILED)
            )
        if experiment:
            return experiment.serve(args, kwargs)
        return functions[side == "candidate"](*args, **kwargs)

    def _is_served_by_candidate(self) -> object:
        """Inside another flow's function the choice is recorded, so that its shadow repeats it."""
        sample_call = self._serve_sampler.sample_call
        if interceptor := get_context().interceptor:
            return interceptor.intercept_call(RANDOM_CHANNEL, lambda: self.name, sample_call)
        return sample_call()

    def _create_experiment[T: Experiment](
        self,
        cls: type[T],
        functions: Any,
        side: Side,
        percentage: float,
        collectors: Sequence[Collector],
    ) -> T:
        options, scheduler = self._options, self._get_scheduler()
        if collectors:
            options = replace(options, keeps_messages=True, collectors=tuple(collectors))
            scheduler = InlineScheduler(scheduler)
        return cls(options, scheduler, functions, side, percentage)

    def _report_failure(self, event: EventName, error: BaseException) -> None:
        get_dispatcher().release_lock()
        if callable(self.serve if event is EventName.SERVE_FAILED else self.percentage):
            self._get_scheduler().count_event(event, type(error).__name__)

    def _get_scheduler(self) -> Scheduler:
        scheduler = self._scheduler
        if scheduler is None or not scheduler.dispatcher.is_current():
            dispatcher = get_dispatcher()
            with dispatcher.lock:
                scheduler = self._scheduler
                if scheduler is None or scheduler.dispatcher is not dispatcher:
                    scheduler = Scheduler(
                        dispatcher, self._capacity, self._options.logger.log_counts
                    )
                    self._scheduler = scheduler
        return scheduler
