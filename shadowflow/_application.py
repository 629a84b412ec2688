"""Distinguishes the application's code from a library's."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

_PACKAGE = __name__.partition(".")[0]

application_packages: set[str] = set()
"""The packages that have created a flow. They may be installed in site-packages."""


@lru_cache(maxsize=1024)
def _has_distribution(package: str, file: str) -> bool:
    """Whether `package` was installed beside its metadata, as by `pip install --target`."""
    prefix = f"{package.lower()}-"
    with suppress(OSError):
        names = os.listdir(file.rpartition(os.sep + package)[0])
        return any(name.lower().startswith(prefix) and name.endswith("-info") for name in names)
    return False


def is_application_namespace(namespace: dict[str, Any]) -> bool:
    """Whether the code with these globals is the application's."""
    package = str(namespace.get("__name__")).partition(".")[0]
    if package in application_packages:
        return True
    if package in sys.stdlib_module_names or package == _PACKAGE:
        return False
    root = sys.modules.get(package)
    root_namespace = object.__getattribute__(root, "__dict__") if type(root) is type(sys) else {}
    file = str(root_namespace.get("__file__") or namespace.get("__file__"))
    is_template = "__jinja_template__" in namespace
    return not ("-packages" in file or is_template or _has_distribution(package, file))


def is_application_class(cls: type) -> bool:
    if type(cls.__module__) is not str or cls.__module__.startswith("_cython"):
        return False
    namespace = getattr(sys.modules.get(cls.__module__), "__dict__", None)
    return is_application_namespace(namespace or {"__name__": cls.__module__})


class Location(NamedTuple):
    file: str
    line: int
    is_application: bool


def describe_frames(frames: Iterable[tuple[FrameType, int]]) -> list[Location]:
    """Omit this package's own frames, unless there are no others."""
    own, others = list[Location](), list[Location]()
    for frame, line in frames:
        file, namespace = frame.f_code.co_filename, frame.f_globals
        is_own = str(namespace.get("__name__")).partition(".")[0] == _PACKAGE
        is_application = is_application_namespace(namespace) and not file.startswith("<")
        (own if is_own else others).append(Location(file, line, is_application))
    return others or own
