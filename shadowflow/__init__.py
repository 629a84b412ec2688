"""Run a rewrite beside the code that it replaces, on live calls, and log where they differ."""

from ._comparison import Comparison, Outcome, Stats
from ._context import in_shadow, time_left
from ._runtime.lifecycle import register_process_hooks as _register_process_hooks

# structlog, cryptography and dictdiffer are slow to import, and `in_shadow` needs none of them.
lazy from ._configure import configure
lazy from ._flow import ShadowFlow
lazy from ._values.handlers import register_type
lazy from ._values.markup import markup
lazy from ._values.paths import UncomparableError
lazy from ._values.snapshot import canonicalize
lazy from .encryption import EncryptionService, NoopEncryptionService, PublicKeyEncryptionService

__all__ = [
    "Comparison",
    "EncryptionService",
    "NoopEncryptionService",
    "Outcome",
    "PublicKeyEncryptionService",
    "ShadowFlow",
    "Stats",
    "UncomparableError",
    "canonicalize",
    "configure",
    "in_shadow",
    "markup",
    "register_type",
    "time_left",
]

_register_process_hooks()  # on import, so that our exit hook is older than the application's
