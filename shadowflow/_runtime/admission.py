"""The process-wide limits on the CPU time and the memory of all shadows."""

from contextlib import suppress
from time import monotonic, process_time

from .._comparison import DropReason
from .._settings import settings
from .job import Job
from .priority import Worker

MAX_BURST_SECONDS = 0.5  # of CPU time
_POLL_SECONDS = 0.002  # between readings of the running workers' CPU clocks


class ResourceBudget:
    """CPU time is a token bucket, because under the GIL live requests lose what shadows use."""

    def __init__(self, running_jobs: dict[Job, Worker]) -> None:
        self._running_jobs = running_jobs
        self._cpu_seconds = MAX_BURST_SECONDS
        self._worker_cpu_time = 0.0
        self._refill_time = self._poll_time = monotonic()
        self.jobs: set[Job] = set()  # those whose `memory_bytes` count

    def find_exhausted_resource(self) -> DropReason | None:
        """The caller holds the lock. A call's size is ignored, so that a diff rate is unbiased."""
        if (share := settings.cpu_budget) is not None:
            now = monotonic()
            # Charging only finished jobs would admit any number of endless ones.
            if self._running_jobs and now - self._poll_time > _POLL_SECONDS:
                self._poll_time = now
                self._charge_running_workers()
            refill = (now - self._refill_time) * share
            self._cpu_seconds = min(self._cpu_seconds + refill, MAX_BURST_SECONDS)
            self._refill_time = now
            if self._cpu_seconds <= 0:
                return "cpu"
        return "memory" if self.jobs and self.exceeds_memory(1) else None

    def _charge_running_workers(self) -> None:
        for worker in list(self._running_jobs.values()):
            with suppress(OSError):
                self.charge_worker(worker, worker.read_cpu_clock())

    def read_live_cpu_lead(self) -> float:
        """Return live code's CPU time minus the workers'. The caller holds the lock."""
        self._charge_running_workers()
        return process_time() - 2 * self._worker_cpu_time

    def exceeds_memory(self, multiple: int) -> bool:
        limit = settings.memory
        return (
            limit is not None
            and sum([job.memory_bytes for job in self.jobs.copy()]) >= multiple * limit
        )

    def charge_cpu(self, seconds: float) -> None:
        if settings.cpu_budget is not None:
            self._cpu_seconds -= seconds  # without the lock: a race loses only one small charge

    def charge_worker(self, worker: Worker, cpu_time: float) -> None:
        """Charge what `worker` has used since its last charge. The caller holds the lock."""
        if cpu_time > worker.charged_cpu_time:
            if settings.cpu_budget is not None:
                self._cpu_seconds -= cpu_time - worker.charged_cpu_time
            self._worker_cpu_time += cpu_time - worker.charged_cpu_time
            worker.charged_cpu_time = cpu_time
