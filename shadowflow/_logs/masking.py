"""Decides which keys of a path may be logged as plaintext."""

import re
import sys

from .._values.paths import WRITES_ROOT, Path, declared_field_names, mask_path, resembles_field_name
from .._values.rules import Rules
from .source_names import source_names

_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
# The keys that shadowflow generates in results and writes, and standard HTTP names.
_BUILTIN_KEYS_TEXT = """
    __attrs__ __class__ __columns__ __index__ __items__ __name__ __unknown__ __value__
    tag attributes text children tail doctype root before after start stop step left right closed
    status headers cookies body template callbacks count number object_list per_page total items
    value path domain expires max-age secure httponly samesite csrftoken sessionid
    sql verb values where http method url form files query redis command args kwargs server db
    mail subject from to cc bcc reply_to not_sent_to bounces_to html attachments filename type
    content options tasks name session messages _flashes message level arguments calls self
    Allow Cache-Control Content-Disposition Content-Encoding Content-Language Content-Type Etag
    Content-Security-Policy Expires Last-Modified Link Location Retry-After Server Vary
    Access-Control-Allow-Origin Www-Authenticate X-Content-Type-Options X-Frame-Options
"""
_BUILTIN_KEYS = frozenset(_BUILTIN_KEYS_TEXT.split())
_LETTER_SEQUENCE = re.compile(r"(?![A-Z][a-z]+$)[A-Za-z]{5,}[0-9]?")
_SYLLABLES = re.compile(
    r"""(?x)(?:
      (?: [bcfgpst]l | [bcdfgptw]r | [cgprstw]h | s[cpt]r | [cpst]hr | sch | spl | s[ckmnpqtw]
        | [dt]w | kn | ps | [^aeiou] )?
      (?: [aeiou]{1,2} | y | iou | ueue )
      (?: [dlnpr]?[cpst]h | ght? | c[kt] | r?[fpsx]t | r?l[dfklmpt] | m[bpn] | mpt | n[cdgkt] | gn
        | r[b-dfgk-nptv] | s[ckmps] | w[dkln] | ff | dd | [b-dfgk-npr-tv-z] )? s?
    )+"""
)
_RARE_BIGRAMS = re.compile(
    r"""(?x) q(?!u) | [jv](?![aeiouy]) | [hwv]v | aa | ao | ii | uu | y[uy] | ij | wu | k[uo]
      | [^aeiounz]z | z[^aeiouyz] | ^x | x[^aeiouctpyh] | i[wyh] | u[whjkz] | uo[^tu] | iu[^ms]"""
)


class Masker:
    """Masks one flow's paths. It may read source files, so call it only in a shadow.

    `trusts_keys` is `plaintext_paths=True`: the user asserts that no key is content.
    """

    def __init__(self, rules: Rules, *, trusts_keys: bool) -> None:
        self._trusts_keys = trusts_keys
        self._rule_keys = {pattern.key_field for pattern in rules.patterns} | {
            segment.step for pattern in rules.patterns for segment in pattern.segments
        }
        source_names.register_caller(sys._getframe(1))

    def __call__(self, path: Path) -> str:
        is_sql = path[:2] == (WRITES_ROOT, "sql")

        def is_loggable(key: str, index: int) -> bool:
            if key in _BUILTIN_KEYS or key in declared_field_names:
                return True
            if is_sql and (index <= 4 or (index == 5 and path[4] in ("values", "where"))):
                return True  # a table, a clause or a column
            if not resembles_field_name(key):
                return False
            if key in self._rule_keys or _is_in_source(key, is_header=path[index - 1] == "headers"):
                return True
            return self._trusts_keys and not _is_random_code(key)

        return mask_path(path, is_loggable)


def _is_in_source(key: str, *, is_header: bool) -> bool:
    """Whether the source has `key`, in any case style that a serializer or a server converts."""
    variants = [key]
    if key[0].islower() and not key.islower():
        variants.append(_CAMEL_CASE_BOUNDARY.sub("_", key).lower())
    if is_header and "-" in key:
        variants += key.lower(), key.upper(), key.removesuffix("-Id") + "-ID"
    # A lookup in `source_names` adds the fields of Django models to `declared_field_names`.
    return any(name in source_names or name in declared_field_names for name in variants)


def _is_random_code(key: str) -> bool:
    """Whether `key` is an unpronounceable sequence of letters, as most booking codes are."""
    if not _LETTER_SEQUENCE.fullmatch(key):
        return False
    words = _CAMEL_CASE_BOUNDARY.split(key.rstrip("0123456789"))
    if len(words) > 1 and max(map(len, words)) < 4:
        return True
    long_words = [word.lower() for word in words if len(word) > 3]
    return any(_RARE_BIGRAMS.search(word) or not _SYLLABLES.fullmatch(word) for word in long_words)
