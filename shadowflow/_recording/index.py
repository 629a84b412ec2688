"""Indexes a finished recording, and finds the recorded counterpart of a shadow's request."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from .._values.snapshot import canonicalize
from .allowlist import Allowlist
from .channel import Channel, Interaction, MatchedWrite, Target, Write
from .clock import TimeSpan, extract_timestamps, is_same_clock_reading
from .recorder import Recorder
from .thread_paths import ThreadPath, count_preceding_writes


class _Read(NamedTuple):
    interaction: Interaction
    timestamps: list[object]
    span: TimeSpan
    write_counts: Counter[Target] | None  # of the preceding writes; None for a shadow's live read


def _build_key(channel: Channel, request: Any) -> tuple[Hashable, list[object]]:
    timestamps: list[object] = []
    identity = extract_timestamps(channel.get_identity(request), timestamps)
    return (channel, canonicalize(identity)), timestamps


def _build_write_key(write: Write) -> Hashable:
    return write.target, extract_timestamps(write.operation, [])


class RecordingIndex:
    """A recording's interactions, classified as reads and writes. It is built in the shadow.

    `live_reads` serve the reads that the recording lacks. With `is_empty`, only they are indexed.
    """

    def __init__(
        self,
        recorder: Recorder,
        allowlist: Allowlist,
        live_reads: list[Recorder],
        *,
        is_empty: bool,
    ) -> None:
        self.span, self._allowlist = recorder.span, allowlist
        self.interactions: Sequence[Interaction] = () if is_empty else recorder.interactions
        self.thread_paths = {} if is_empty else recorder.thread_paths
        self.writes: list[tuple[Write, MatchedWrite]] = []
        self.preceding_writes: dict[Interaction, int] = {}  # for each read with a thread path
        self._reads: list[tuple[Interaction, TimeSpan, Counter[Target] | None]] = []
        self._live_reads = [reads for reads in live_reads if not reads.error]
        if self.interactions:
            self._classify_interactions()

    def _classify_interactions(self) -> None:
        write_counts: Counter[Target] = Counter()
        thread_counts: Counter[ThreadPath] = Counter()
        for interaction in self.interactions:
            if interaction.channel.is_allowed(interaction.request, self._allowlist):
                continue
            writes = interaction.channel.get_writes(interaction.request)
            path = self.thread_paths.get(interaction, ())
            if writes is None:
                if path:
                    self.preceding_writes[interaction] = count_preceding_writes(path, thread_counts)
                self._reads.append((interaction, self.span, write_counts))
                continue
            thread_counts[path] += len(writes)
            for index, write in enumerate(writes):
                match = MatchedWrite(interaction, index, len(writes))
                self.writes.append((write._replace(thread_path=path) if path else write, match))
            write_counts = write_counts + Counter(write.location for write in writes)

    def _group_by_channel(self) -> Iterator[tuple[Channel, list[Interaction]]]:
        for channel in {match.interaction.channel for _, match in self.writes}:
            yield channel, [item for item in self.interactions if item.channel is channel]

    @cached_property
    def effective_writes(self) -> list[tuple[Write, MatchedWrite]]:
        """The `writes` that were not rolled back."""
        groups = self._group_by_channel()
        rolled_back = {
            item for channel, items in groups for item in channel.find_rolled_back(items)
        }
        return [
            (write, match) for write, match in self.writes if match.interaction not in rolled_back
        ]

    def get_effective_writes(self) -> list[Write]:
        return [write for write, _ in self.effective_writes]

    def find_uncommitted_locations(self) -> set[Target]:
        groups = self._group_by_channel()
        pending = {item for channel, items in groups for item in channel.find_uncommitted(items)}
        return {write.location for write, match in self.writes if match.interaction in pending}

    @cached_property
    def earlier_real_reads(self) -> set[Interaction]:
        return {item for recorder in self._live_reads for item in recorder.interactions}

    @cached_property
    def reads(self) -> dict[Hashable, list[_Read]]:
        reads = defaultdict(list)
        live_reads = [
            (interaction, recorder.span, None)
            for recorder in self._live_reads
            for interaction in recorder.interactions
        ]
        for interaction, span, write_counts in (*self._reads, *live_reads):
            key, timestamps = _build_key(interaction.channel, interaction.request)
            reads[key].append(_Read(interaction, timestamps, span, write_counts))
        return reads


class RequestMatcher:
    """One shadow's position in a recording. The caller serializes the calls with a lock."""

    def __init__(self, recording: RecordingIndex, span: TimeSpan, writes: list[Write]) -> None:
        self._recording, self._span, self._writes = recording, span, writes
        self._write_counts: Counter[Target] = Counter()
        self._replayed: set[Interaction] = set()
        self._unmatched: dict[Hashable, deque[tuple[Write, MatchedWrite]]] = defaultdict(deque)
        for write, match in recording.writes:
            self._unmatched[_build_write_key(write)].append((write, match))

    def match_write(self, write: Write) -> MatchedWrite | None:
        """Take the next recorded write of the same operation, preferably from the same thread."""
        self._writes.append(write)
        queue, location, match = self._unmatched[_build_write_key(write)], write.location, None
        if queue:
            paths = (item.thread_path for item, _ in queue) if write.thread_path else ()
            index = next((i for i, path in enumerate(paths) if path == write.thread_path), 0)
            recorded, match = queue[index]
            del queue[index]
            if self._agrees_by_clock(recorded.location, self._recording.span, location):
                location = recorded.location  # a key or a file's name may contain a timestamp
        self._write_counts[location] += 1
        return match

    def match_read(self, channel: Channel, request: Any, path: ThreadPath) -> Interaction | None:
        """Find an equal read at the same position among the writes that could affect it."""
        key, timestamps = _build_key(channel, request)
        reads = self._recording.reads.get(key, ())
        equal = [read for read in reads if read.timestamps == timestamps]
        equal = equal or [
            read for read in reads if self._agrees_by_clock(read.timestamps, read.span, timestamps)
        ]
        if not (interaction := self._find_in_thread(equal, path)):
            # Identical preceding writes are best, and need no query for the dependencies.
            valid = [read for read in equal if read.write_counts == self._write_counts]
            if channel.is_ordered or not valid:
                valid = [read for read in equal if self._is_unaffected(read, request)]
            valid = valid or [read for read in equal if read.write_counts is None]
            unused = (read.interaction for read in valid if read.interaction not in self._replayed)
            if not (interaction := next(unused, None)):
                return valid[-1].interaction if valid and channel.repeats_last_response else None
        self._replayed.add(interaction)
        return interaction

    def _find_in_thread(self, reads: list[_Read], path: ThreadPath) -> Interaction | None:
        """Other threads write at arbitrary times, so only this thread's writes fix a position."""
        recording = self._recording
        if not (recording.thread_paths and path):
            return None
        count = count_preceding_writes(path, Counter(write.thread_path for write in self._writes))
        for interaction, *_ in reads:
            is_in_thread = recording.thread_paths.get(interaction) == path
            is_unused = is_in_thread and interaction not in self._replayed
            if is_unused and recording.preceding_writes[interaction] == count:
                return interaction
        return None

    def _agrees_by_clock(self, recorded: Sequence[Any], span: TimeSpan, own: Sequence[Any]) -> bool:
        return len(recorded) == len(own) and all(
            first == second or is_same_clock_reading(first, span, second, self._span)
            for first, second in zip(recorded, own, strict=True)
        )

    def _is_unaffected(self, read: _Read, request: Any) -> bool:
        recorded, current = read.write_counts, self._write_counts
        if recorded is None or recorded == current:
            return recorded is not None
        return not any(
            read.interaction.channel.is_affected_by(item, target)
            for item in (request, read.interaction.request)
            for target in recorded ^ current
        )
