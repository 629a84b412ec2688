"""Detects agreement that depends on a state which the shadow would not have had on its own."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

from .channel import Target, Write
from .replayer import RealRead, Replayer

type _WriteKey = tuple[Hashable, Target, int]  # a thread, a target, and an ordinal within the two


def has_stale_read(replayer: Replayer, real_reads: Sequence[RealRead], *, is_case: bool) -> bool:
    """Whether a real read may have seen other writes than those that the shadow had made by then.

    With `is_case`, only the reads that the case stores are known to follow the recorded writes.
    """
    if not real_reads:
        return False
    recording = replayer.recording
    served = Counter(write.location for write in recording.get_effective_writes())
    uncommitted, kept_ids = recording.find_uncommitted_locations(), set(map(id, replayer.writes))
    for read, writes in real_reads:
        if read.channel.is_isolated(read):
            continue
        own = Counter(write.location for write in writes)
        locations = {
            *(served ^ own),
            *(item.location for item in writes if id(item) not in kept_ids),
        }
        if is_case and read not in recording.earlier_real_reads:
            locations.update(served)
        elif not read.channel.sees_uncommitted_writes(read):
            locations.update(uncommitted)
        if any(read.channel.is_affected_by(read.request, location) for location in locations):
            return True
    return False


def has_reordered_write(replayer: Replayer) -> bool:
    """Whether the shadow swapped two writes to different targets, and one depends on the other."""
    if not replayer.writes:
        return False
    recorded = replayer.recording.effective_writes
    sides = [write for write, _ in recorded], replayer.writes
    recorded_keys, own_keys = map(_create_keys, sides)
    if recorded_keys == own_keys:
        return False
    common_keys = {*recorded_keys} & {*own_keys}
    recorded_counts = _count_preceding(key for key in recorded_keys if key in common_keys)
    own_counts = _count_preceding(key for key in own_keys if key in common_keys)
    return any(
        match.interaction.channel.is_affected_by(match.interaction.request, target)
        for key, (write, match) in zip(recorded_keys, recorded, strict=True)
        if key in common_keys
        for target in recorded_counts[key] ^ own_counts[key]
        if target[0] == write.target[0]
    )


def _create_keys(writes: Sequence[Write]) -> list[_WriteKey]:
    counts: Counter[Hashable] = Counter()
    keys: list[_WriteKey] = []
    for write in writes:
        group = write.thread_path[:-1], write.target
        counts[group] += 1
        keys.append((*group, counts[group]))
    return keys


def _count_preceding(keys: Iterable[_WriteKey]) -> dict[_WriteKey, Counter[Target]]:
    """Count each write's predecessors in its thread. The order between threads is arbitrary."""
    counts: defaultdict[Hashable, Counter[Target]] = defaultdict(Counter)
    preceding = {}
    for key in keys:
        thread_id, target, _ = key
        preceding[key] = counts[thread_id].copy()
        counts[thread_id][target] += 1
    return preceding
