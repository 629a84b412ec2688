"""Results and arguments as data: snapshots, copies, the canonical form and the diff.

Nothing in this package starts a thread or performs I/O.
"""
