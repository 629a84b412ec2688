"""Admits, runs and counts one flow's jobs: on the thread pool, or inline for a test."""

import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from time import monotonic, thread_time
from typing import Any

from .._comparison import DropReason, EventName, Outcome, Stats
from .._errors import contain_error
from .._settings import settings
from .dispatcher import Dispatcher
from .executor import Empty, SimpleQueue, get_unpatched
from .job import Job, State
from .priority import CPU_BOUND_SECONDS, POLL_SECONDS, GilWaitTimer, Worker, set_timer_slack

WORKER_IDLE_SECONDS = 1.0  # how long a worker waits for its flow's next job
_CANCEL_INTERVAL_SECONDS = 0.5
_LOG_START_SECONDS = 0.1  # a faster job's start is logged just before its result

_create_lock = get_unpatched("allocate_lock")
NEW, ADMITTED, QUEUED, RUNNING, REPORTING, TIMED_OUT, OVERRUN, DONE = State

type EventCounts = Counter[tuple[EventName, str]]
"""Occurrences of each event and detail, such as the reason for a drop."""


class Scheduler:
    """Owns one flow's jobs in one process. The dispatcher's lock guards all of its state.

    `log_events` takes the event counts, and whether timed-out jobs hold every permit.
    """

    is_inline = False

    def __init__(
        self, dispatcher: Dispatcher, capacity: int, log_events: Callable[[EventCounts, bool], None]
    ) -> None:
        self.dispatcher, self._capacity, self._log_events = dispatcher, capacity, log_events
        self.deferred_jobs: weakref.WeakSet[Job] = weakref.WeakSet()  # waiting for a commit
        self._lock, self._budget = dispatcher.lock, dispatcher.budget
        self._semaphore = threading.BoundedSemaphore(capacity)
        self._jobs: set[Job] = set()  # those that hold a permit
        self._queue: SimpleQueue[Job] = SimpleQueue()
        self._idle_workers = 0  # those waiting on `_queue` that no queued job has claimed
        self._cpu_estimate = CPU_BOUND_SECONDS  # for one job; a new flow is assumed CPU-bound
        self._deadline_check_time = 0.0  # `_check_deadlines` is scheduled for no later than this
        self._counts = dict.fromkeys(["dropped", "recorded", *Outcome], 0)
        self._events: EventCounts = Counter()
        self._next_flush_time = 0.0
        self._pending_jobs: set[object] = set()  # submitted, and not yet logged
        self._pending_flushes: set[object] = set()
        self._waiters: list[tuple[set[object], Any]] = []  # what each awaits, and its lock
        dispatcher.schedulers.add(self)

    # On the caller's thread

    def run_step(self, job: Job, step: Callable[..., Any], *args: Any) -> Any:
        """Run library code for `job`, and charge its CPU time. If it fails, drop the job."""
        try:
            if settings.cpu_budget is None:
                return step(*args)
            cpu_time = thread_time()
            value = step(*args)
            if job.was_admitted:  # or drops would keep the budget exhausted
                self._budget.charge_cpu(thread_time() - cpu_time)
        except BaseException as error:
            self.recover(error, job)
            return None
        return value

    def admit(self, job: Job, *, is_resumed: bool = False) -> DropReason | None:
        """Take a permit without blocking, or return why `job` must be dropped.

        A job that is resumed after a commit already has its copies, so the budget does not apply.
        """
        with self._lock:
            if self.dispatcher.exit_start_time is not None:
                return "shutdown"
            if not is_resumed and (reason := self._budget.find_exhausted_resource()):
                return reason
            if not self._semaphore.acquire(blocking=False):
                return "capacity"
            self._jobs.add(job)
            self._budget.jobs.add(job)
            job.state, job.was_admitted = ADMITTED, True
            return None

    def submit(self, job: Job, timeout: float) -> None:
        dispatcher, now = self.dispatcher, monotonic()
        job.timeout, job.deadline = timeout, now + timeout
        job.log_start_time = now + _LOG_START_SECONDS
        due_time = now + min(timeout, _LOG_START_SECONDS)
        with self._lock:
            if dispatcher.exit_start_time is not None:
                return self.drop(job, "shutdown")
            if not now < self._deadline_check_time <= due_time:
                if not dispatcher.post(dispatcher.schedule_timer, self._check_deadlines, due_time):
                    return self.drop(job, "internal")
                self._deadline_check_time = due_time
            if self._idle_workers:
                self._idle_workers -= 1
                self._queue.put(job)
            elif not dispatcher.post(self._start_worker, job):
                return self.drop(job, "internal")
            # Only now, so that an error above, such as a full stack, leaves no job that never ends.
            job.state = QUEUED
            self._pending_jobs.add(job)
            if self._cpu_estimate >= CPU_BOUND_SECONDS:  # the caller may wait for the GIL at once
                dispatcher.priority.set_cpu_bound(job, True)
            return None

    def move_permit(self, source: Job, target: Job) -> None:
        """Admit `target` in place of `source`, which the scheduler then no longer refers to."""
        with self.dispatcher.lock:
            source.state, target.state, target.was_admitted = NEW, source.state, source.was_admitted
            for jobs in () if self.is_inline else (self._jobs, self._budget.jobs):
                if source in jobs:
                    jobs.add(target)
                    jobs.discard(source)

    def withdraw(self, job: Job, state: State = DONE) -> None:
        """Release the permit of a job that was not submitted, and count nothing."""
        with self._lock:
            if job.state is ADMITTED:
                self._release_job(job, state)

    def drop(self, job: Job, reason: DropReason) -> None:
        """Drop `job`, unless a worker has started it."""
        with self._lock:
            if job.state in (NEW, ADMITTED, QUEUED):
                self._count_result(job, reason)
                self._release_job(job, DONE)
                self._mark_done(job, self._pending_jobs)

    def recover(self, error: BaseException, job: Job | None = None) -> None:
        """Contain an exception from library code on an application's thread, and drop `job`."""

        def repair_state(_error: BaseException) -> None:
            self.dispatcher.release_lock()
            with self._lock:
                # A signal handler's exception can lose a permit, or leave the semaphore locked.
                semaphore = threading.BoundedSemaphore(self._capacity)
                for _ in self._jobs:
                    semaphore.acquire(blocking=False)
                self._semaphore = semaphore
                if job:
                    self.drop(job, "internal")

        contain_error(error, repair_state)

    # On the dispatcher's thread

    def _start_worker(self, job: Job) -> None:
        if not self.dispatcher.submit_task(partial(self._run_worker, [job])):
            if self.dispatcher.exit_start_time is None:
                self.drop(job, "internal")
            else:  # no thread can start during exit, whose wait is bounded
                self._run_job(job, Worker(), is_resident=False)

    def _check_deadlines(self, now: float) -> float:
        """A timer, which reports the jobs that are slow, and cancels those past their deadline."""
        tasks: list[Callable[[], None]] = []
        with self._lock:
            due_times = [self._deadline_check_time if self._deadline_check_time > now else math.inf]
            for job in self._find_jobs(QUEUED, RUNNING):
                if job.deadline <= now and job.state is QUEUED and self.dispatcher.running_jobs:
                    job.deadline = now + job.timeout  # other shadows have delayed its worker
                if job.deadline <= now:
                    job.state = TIMED_OUT if job.state is RUNNING else REPORTING
                    tasks.append(partial(self._expire_job, job))
                    continue
                if job.log_start_time <= now:
                    job.log_start_time, job.log_start_lock = math.inf, _create_lock()
                    tasks.append(job.log_start)
                due_times.append(min(job.log_start_time, job.deadline))
            overdue_jobs = self._find_jobs(TIMED_OUT, OVERRUN)
        for job in overdue_jobs:
            job.cancel_shadow()
            due_times.append(now + _CANCEL_INTERVAL_SECONDS)
        for task in tasks:
            self.dispatcher.submit_logging_task(task)
        return min(due_times)

    def _check_events(self, now: float) -> float:
        """A timer, which logs the event counts at most once per second."""
        if self._events and self._pending_flushes:  # a blocked logger must hold only one thread
            return now + 1
        if self._events and now < self._next_flush_time:
            return self._next_flush_time
        if self._events:
            self.dispatcher.submit_logging_task(self._create_flush_task())
        return math.inf

    # On a worker

    def _run_worker(self, jobs: list[Job]) -> None:
        """Run jobs until the flow is idle. `jobs` is emptied, so that no variable retains one."""
        worker = Worker()
        while True:
            if jobs:
                self._run_job(jobs.pop(), worker, is_resident=True)
            try:
                jobs.append(self._queue.get(timeout=WORKER_IDLE_SECONDS))
            except Empty:
                with self._lock:
                    if self._queue.empty():
                        self._idle_workers = max(self._idle_workers - 1, 0)  # a signal can skew it
                        return

    def _run_job(self, job: Job, worker: Worker, *, is_resident: bool) -> None:
        start_cpu_time, is_in_time = worker.charged_cpu_time, False
        try:
            if self._start_job(job, worker):
                try:
                    job.run_shadow()
                finally:
                    with self._lock:
                        is_in_time = job.state is RUNNING
                        job.state = DONE if job.state is OVERRUN else REPORTING
                    if is_in_time:
                        self.publish(job, job.get_result())
        except BaseException:  # it is counted as an internal drop, and the worker continues
            pass
        cpu_time = thread_time()
        self._cpu_estimate = max(cpu_time - start_cpu_time, self._cpu_estimate * 0.7)
        with self._lock:
            self.dispatcher.running_jobs.pop(job, None)
            self._budget.charge_worker(worker, cpu_time)
            self._idle_workers += is_resident
            if is_in_time:
                self._finish_job(job)
            elif job.state is DONE:
                self._release_job(job, DONE)

    def _start_job(self, job: Job, worker: Worker) -> bool:
        """False if `job` has been dropped, or has expired."""
        dispatcher, priority, now = self.dispatcher, self.dispatcher.priority, monotonic()
        has_slack = set_timer_slack(self._cpu_estimate >= CPU_BOUND_SECONDS)
        with self._lock:
            if job.state is not QUEUED:
                return False
            job.state, job.worker = RUNNING, worker
            if has_slack:
                job.gil_timer = GilWaitTimer(worker)
                job.start_live_cpu_lead = self._budget.read_live_cpu_lead()
            dispatcher.running_jobs[job], worker.polled_cpu_time = worker, worker.charged_cpu_time
            if priority.poll_until or dispatcher.post(
                dispatcher.schedule_timer, priority.poll_jobs, now + POLL_SECONDS
            ):
                priority.poll_until = now + 1
            return True

    def _expire_job(self, job: Job) -> None:
        try:
            self.publish(job, job.expire())
        finally:
            with self._lock:
                self._finish_job(job)

    def _finish_job(self, job: Job) -> None:
        if not job.is_counted:
            self._count_result(job, "internal")
        if job.state is TIMED_OUT:
            job.state = OVERRUN
        else:
            self._release_job(job, DONE)
        self._mark_done(job, self._pending_jobs)

    def _was_starved(self, job: Job) -> bool:
        """Whether `job` never started, or waited for the GIL for over a tenth of its timeout.

        It does not count if other shadows were the main cause, since they may be endless too.
        """
        if timer := job.gil_timer:
            with self._lock:
                is_live_busier = self._budget.read_live_cpu_lead() > job.start_live_cpu_lead
            return is_live_busier and timer.get_wait_seconds() > job.timeout / 10
        return job.worker is None and job.was_admitted

    # On any thread

    def publish(self, job: Job, result: Any) -> None:
        """`result` is a `Result`, a `DropReason`, or None for a call that was only recorded."""
        if result is None:
            with self._lock:
                job.is_counted = True
                self._counts["recorded"] += 1
            return
        if type(result) is not str and result.outcome is Outcome.TIMEOUT and self._was_starved(job):
            result = "starved"
        with self._lock:
            self._count_result(job, result)
        if type(result) is not str:
            job.publish(result)

    def _count_result(self, job: Job, result: Any) -> None:
        job.is_counted = True
        if type(result) is str:
            self._counts["dropped"] += 1
            self.count_event(EventName.DROPPED, result)
        else:
            self._counts[result.outcome] += 1

    def _release_job(self, job: Job, state: State) -> None:
        """Move `job` to `NEW` or `DONE`, and release what that state does not hold."""
        job.state = state
        if job in self._jobs:
            self._jobs.discard(job)
            self._semaphore.release()
        if state is DONE:
            self._budget.jobs.discard(job)
        if job in self.dispatcher.priority.cpu_bound_jobs:
            self.dispatcher.priority.set_cpu_bound(job, False)

    def _find_jobs(self, *states: State) -> list[Job]:
        return [job for job in self._jobs.copy() if job.state in states]

    def count_event(self, event: EventName, detail: str) -> None:
        with self._lock:
            is_first = not self._events
            self._events[event, detail] += 1
            if is_first:
                self.dispatcher.post(self.dispatcher.schedule_timer, self._check_events, 0)

    def _create_flush_task(self) -> Callable[[], None]:
        def flush_events() -> None:
            try:
                self._log_events(events, len(self._find_jobs(TIMED_OUT, OVERRUN)) >= self._capacity)
            finally:
                with self._lock:
                    self._mark_done(flush_events, self._pending_flushes)

        with self._lock:
            events, self._events = self._events, Counter()
            self._next_flush_time = monotonic() + 1
            self._pending_flushes.add(flush_events)
        return flush_events

    def get_stats(self) -> Stats:
        with self._lock:
            running = self._find_jobs(QUEUED, RUNNING, REPORTING, TIMED_OUT, OVERRUN)
            sampled = sum(self._counts.values()) + sum(not job.is_counted for job in running)
            counts = {str(name): count for name, count in self._counts.items()}
            return Stats(sampled=sampled, running=len(running), **counts)

    def wait(self, deadline: float) -> bool:
        """Wait until the jobs submitted so far are logged, and then until the events are."""
        are_jobs_done = self._wait_for(self._pending_jobs, deadline)
        if self._events:
            task = self._create_flush_task()
            if not self.dispatcher.post(self.dispatcher.submit_logging_task, task):
                task()
        return (
            not self._pending_flushes or self._wait_for(self._pending_flushes, deadline)
        ) and are_jobs_done

    def _wait_for(self, pending: set[object], deadline: float) -> bool:
        with self._lock:
            if not pending:
                return True
            waiter = pending.copy(), _create_lock()
            waiter[1].acquire()
            self._waiters.append(waiter)
        try:
            return self.dispatcher.backend.acquire_lock(waiter[1], max(deadline - monotonic(), 0))
        finally:
            with self._lock:
                self._waiters = [other for other in self._waiters if other is not waiter]

    def _mark_done(self, item: object, pending: set[object]) -> None:
        pending.discard(item)
        for awaited, lock in self._waiters:
            if item in awaited:
                awaited.discard(item)
                if not awaited:
                    lock.release()

    def abandon_jobs(self) -> None:
        """Count the jobs that exit is about to interrupt."""
        with self._lock:
            for job in self._find_jobs(QUEUED, RUNNING):
                job.state = OVERRUN
                self._count_result(job, "shutdown")
            for pending_job in self._pending_jobs.copy():
                self._mark_done(pending_job, self._pending_jobs)


class InlineScheduler(Scheduler):
    """Runs each job at once on the caller's thread, with no limits. `parent` keeps the counts.

    An internal error is raised, so that a test cannot pass for lack of a comparison.
    """

    is_inline = True

    def __init__(self, parent: Scheduler) -> None:
        self.dispatcher, self._parent = parent.dispatcher, parent

    def run_step(self, job: Job, step: Callable[..., Any], *args: Any) -> Any:
        return step(*args)

    def admit(self, job: Job, *, is_resumed: bool = False) -> None:
        job.state = ADMITTED

    def submit(self, job: Job, timeout: float) -> None:
        job.deadline = monotonic() + timeout
        job.run_shadow()
        self._parent.publish(job, job.get_result())

    def withdraw(self, job: Job, state: State = DONE) -> None:
        pass

    def drop(self, job: Job, reason: DropReason) -> None:
        pass

    def count_event(self, event: EventName, detail: str) -> None:
        self._parent.count_event(event, detail)
