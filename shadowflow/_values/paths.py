"""Paths into a value: their syntax, their masking for logs, and the errors that carry one."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from .scalars import Literal, format_scalar, quote_string

Step = str | int | Literal
"""A string key, a list index, or any other key."""
Path = tuple[Step, ...]
WRITES_ROOT = Literal("@")
"""The first step of a path into the writes. Any other path is into the result."""
declared_field_names: set[str] = set()

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_FIELD_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,47}")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_WORD_WITH_DIGITS = re.compile(
    r"(?i)(?<![a-z])(sha(256|512)|base64|p(50|90|95|99)|line_[1-9]|i18n|e2e|b2[bc]|2fa)(?![0-9a-z])"
)
_NOT_A_FIELD_NAME = re.compile(
    r"""(?x)
      [0-9].*[0-9] | (?<![a-z])[0-9] | [0-9][a-z]       # any digit except one that ends a word
    | (?i:^(?:[sprw]k|tok|cus|gh[oprsu]|xox[a-z])[_-])  # prefixes of API keys and ids
    | [A-Z]{2}.*-.*[A-Z]{2}                             # a code such as ACME-GOLD
    | (?:-[a-z]+){3}                                    # a slug
    """
)
_NOT_A_WORD = re.compile(
    r"""(?x)
      (?i: .{15} | [b-df-hj-np-tv-xz]{6} | ^[a-f]{8,}$ )
    | (?=.{6}) .* [B-DF-HJ-NP-TV-XZ]{4}  # four consecutive consonants, and too long for an acronym
    """
)


def get_key_step(key: str | int | Literal) -> Step:
    """Return the step for a dict key. An int key is wrapped to distinguish it from an index."""
    return Literal(format_scalar(key)) if type(key) is int else key


@lru_cache(maxsize=2048)
def _consists_of_words(key: str) -> bool:
    if _NOT_A_FIELD_NAME.search(_WORD_WITH_DIGITS.sub("n", key)):
        return False
    words = _WORD.findall(key)
    # A random token changes case every two or three letters, and has few vowels.
    is_random = len(words) > 2 and not key.islower() and sum(map(len, words)) < 3 * len(words)
    if len(key) >= 12 and key.isalnum():
        is_random |= sum(map(key.lower().count, "aeiou")) < len(key) / 5
    return not is_random and not any(map(_NOT_A_WORD.search, words))


def resembles_field_name(key: str) -> bool:
    return bool(_FIELD_NAME.fullmatch(key)) and _consists_of_words(key)


def declare_field_names(names: Iterable[str]) -> None:
    """Register the names of a class's fields or a query's columns, which are never content."""
    if len(declared_field_names) < 100_000:  # a program may create classes dynamically
        declared_field_names.update(names)


def _format_step(step: Step) -> str:
    if isinstance(step, int):
        return f"[{step}]"
    if isinstance(step, Literal):
        return f"[<{step.text}>]"
    return f".{step}" if _IDENTIFIER.fullmatch(step) else f"[{quote_string(step)}]"


def _split_root(path: Sequence[Step]) -> tuple[str, int]:
    """Return the root symbol, and the index of the first step below it."""
    return ("@", 1) if path and path[0] is WRITES_ROOT else ("$", 0)


def format_path(path: Sequence[Step]) -> str:
    root, start = _split_root(path)
    return root + "".join(map(_format_step, path[start:]))


def mask_path(
    path: Sequence[Step],
    is_loggable: Callable[[str, int], bool] = lambda key, _index: resembles_field_name(key),
) -> str:
    """Format a path for plaintext logs. A long path is truncated to an ancestor.

    A key is replaced by `*` unless `is_loggable(key, index_in_path)` is true.
    """
    text, start = _split_root(path)
    for index, step in enumerate(path[start:], start):
        if len(text) > 150:
            break
        is_visible_key = isinstance(step, str) and len(step) < 100 and is_loggable(step, index)
        text += _format_step(step) if is_visible_key or isinstance(step, int) else ".*"
    return text


class UncomparableError(Exception):
    """A value has no canonical form. The message names the type or limit, and the masked path."""


class UnreadableError(UncomparableError):
    """Raised only by this library, so `cause` contains no content and may be logged."""

    def __init__(self, cause: str, *, has_path: bool = True, remedy: str | None = None) -> None:
        super().__init__(cause)
        self.description = cause
        self.remedy = remedy
        self.container_class: type | None = None  # of the object that holds the unreadable value
        self._has_path = has_path
        self._reversed_steps: list[Step] = []

    @property
    def cause(self) -> str:
        text = self.description
        if self.container_class:
            text = f"{self.container_class.__name__}, which holds {text}"
        return f"{self.remedy} for {text}" if self.remedy else text

    @property
    def path(self) -> Path | None:
        return tuple(self._reversed_steps[::-1]) if self._has_path else None

    def prepend_step(self, step: Step) -> None:
        """Extend `path` by one step toward the root, as the error propagates."""
        self._reversed_steps.append(step)

    def __str__(self) -> str:
        return self.cause if self.path is None else f"{self.cause} at {mask_path(self.path)}"


class LimitError(UnreadableError):
    def __init__(self, cause: str) -> None:
        super().__init__(cause, has_path=False)

    def with_remedy(self) -> LimitError:
        """Return this error with the remedy that applies to a result."""
        return LimitError(f"{self.description}; use normalize to compare a part or a digest")
