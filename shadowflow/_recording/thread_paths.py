"""Identifies a function's threads and tasks equally on both sides, regardless of scheduling.

A thread's id is its parent's id, followed by its position among that parent's children.
"""

from collections.abc import Iterable, Mapping

from .._context import ExecutionContext, StateStore, get_context

type ThreadPath = tuple[int, ...]
"""A thread's id, followed by its number of children so far. Empty until a thread is started."""


class _ThreadNode:
    def __init__(self, thread_id: tuple[int, ...] = ()) -> None:
        self.thread_id, self.child_count = thread_id, 0


class _ThreadNodes(dict[StateStore, _ThreadNode]):
    """The running thread's node for each interceptor. The root is in the interceptor's state."""


def _find_node(interceptor: StateStore) -> _ThreadNode | None:
    nodes = get_context().find_state(_ThreadNodes)
    return (nodes and nodes.get(interceptor)) or interceptor.find_state(_ThreadNode)


def get_thread_path(interceptor: StateStore) -> ThreadPath:
    node = _find_node(interceptor)
    return (*node.thread_id, node.child_count) if node else ()


def create_child_context(interceptors: Iterable[StateStore]) -> ExecutionContext:
    """Return the context for a thread or task that is about to start."""
    nodes = _ThreadNodes()
    for interceptor in interceptors:
        parent = _find_node(interceptor) or interceptor.get_state(_ThreadNode)
        parent.child_count += 1
        nodes[interceptor] = _ThreadNode((*parent.thread_id, parent.child_count))
    return get_context().with_state(nodes)


def create_detached_context(interceptor: StateStore) -> ExecutionContext:
    """Return a context whose new threads do not count as children of the function's threads."""
    return get_context().with_state(_ThreadNodes({interceptor: _ThreadNode((0,))}))


def count_preceding_writes(thread_path: ThreadPath, counts: Mapping[ThreadPath, int]) -> int:
    """Count a thread's own writes, and those that its ancestors made before it started."""
    thread_id = thread_path[:-1]
    return sum(
        count
        for path, count in counts.items()
        if path[:-1] == thread_id or (path[:-1] == thread_id[: len(path[:-1])] and path < thread_id)
    )
