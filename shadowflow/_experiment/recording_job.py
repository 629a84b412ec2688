"""A sampled call that has no candidate, and is only stored in the corpus."""

from .._comparison import DropReason
from .._result import Result
from .experiment import Experiment


class RecordingJob(Experiment):
    """It logs no comparison. Its shadow only reads the lazy parts of the result."""

    has_candidate = False

    def get_result(self) -> Result | DropReason | None:  # type: ignore[override]
        return "corpus" if self.has_failed_to_store else None

    def expire(self) -> DropReason:
        super().expire()
        return "corpus"

    def log_start(self) -> None:
        pass
