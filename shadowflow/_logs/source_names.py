"""Indexes the identifiers and string literals in the application's source.

A dict key that is among them is not content. They are read from each module's code objects, never
from its variables, which may hold content.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import CodeType, FrameType, FunctionType
from typing import Any

from .._application import application_packages
from .._errors import contain_errors
from .._values.introspection import get_module_namespace, is_library_module
from .._values.paths import declare_field_names

_PACKAGE = __name__.partition(".")[0]
_NAME = re.compile(r"[A-Za-z_][\w-]*")
_TITLE_CASE = re.compile(r"[A-Z][a-z]+")  # a class name or a label, but also a surname
# A string that lists field names: a query, or a comma-separated list such as a CSV header.
_FIELD_LIST = re.compile(r"(?i)\s*(?:select\s|with\s+\w+\s+as\b|\w+(?:, ?\w+)+\s*$)")


def _extract_literals(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if type(constant) is tuple or type(constant) is frozenset:
            yield from _extract_literals(constant)
        elif type(constant) is str and (_NAME.fullmatch(constant) or _FIELD_LIST.match(constant)):
            yield from _NAME.findall(constant)


def _extract_names(code: CodeType) -> set[str]:
    nested_code = [constant for constant in code.co_consts if type(constant) is CodeType]
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    identifiers = {*code.co_names, *code.co_freevars, *parameters, code.co_name}
    names = {*identifiers, *_extract_literals(code.co_consts)}
    names -= {*filter(_TITLE_CASE.fullmatch, identifiers)}
    return names.union(*map(_extract_names, nested_code))


def _load_code_objects(module_name: str, namespace: dict[str, Any]) -> list[CodeType]:
    file = namespace.get("__file__")
    if type(file) is not str or file.startswith("<"):  # a notebook has functions, but no file
        functions = [value for value in list(namespace.values()) if type(value) is FunctionType]
        return [f.__code__ for f in functions if f.__module__ == module_name == "__main__"]
    if file.endswith((".py", ".pyc")) or module_name == "__main__":
        loader = SourcelessFileLoader if file.endswith(".pyc") else SourceFileLoader
        with contain_errors():  # the file may have been deleted or modified since its import
            return list(filter(None, [loader(module_name, file).get_code(module_name)]))
    return []


class SourceNameIndex:
    """Updated on lookup. Concurrent updates only repeat work, so there is no lock."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._indexed_modules: set[str] = set()
        self._fileless_code: list[CodeType] = []
        self._indexed_counts: object = None  # of modules and packages, at the last update

    def register_caller(self, frame: FrameType | None) -> None:
        """Treat the package that is creating a flow as application code."""
        while frame and (package := _get_package(frame)) == _PACKAGE:
            frame = frame.f_back
        if frame and package not in sys.stdlib_module_names:
            application_packages.add(package)
            if frame.f_code.co_filename.startswith("<") and frame.f_code not in self._fileless_code:
                self._fileless_code.append(frame.f_code)
                self._indexed_counts = None

    def __contains__(self, key: str) -> bool:
        if key not in self._names:
            counts = len(sys.modules), len(application_packages)
            if counts != self._indexed_counts:
                self._index_modules()
                self._indexed_counts = counts
        return key in self._names

    def _index_modules(self) -> None:
        django_prefixes = tuple(f"{name}." for name in _scan_django_apps())
        self._names.update(*map(_extract_names, self._fileless_code))
        for module_name, module in sys.modules.copy().items():
            package = module_name.partition(".")[0]
            if module_name in self._indexed_modules or package == _PACKAGE:
                continue
            is_library = package not in application_packages
            is_library = is_library and is_library_module(module_name)
            if not is_library or f"{module_name}.".startswith(django_prefixes):
                self._index_module(module_name, get_module_namespace(module), is_library)

    def _index_module(self, module_name: str, namespace: dict[str, Any], is_library: bool) -> None:
        for code in _load_code_objects(module_name, namespace):
            for name in _extract_names(code):
                is_label = is_library and _TITLE_CASE.fullmatch(name)
                if not (is_label or _is_django_contrib_module(namespace.get(name))):
                    self._names.add(name)
        self._indexed_modules.add(module_name)


def _is_django_contrib_module(value: object) -> bool:
    """Their names are excluded: every project imports `admin`, which is also a user name."""
    name = get_module_namespace(value).get("__name__")
    return type(name) is str and name.startswith("django.contrib.")


def _get_package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _scan_django_apps() -> list[str]:
    """Declare the fields of every model, and return the installed apps other than Django's."""
    registry = getattr(sys.modules.get("django.apps"), "apps", None)
    if registry is None or not registry.ready:
        return []
    for model in registry.get_models():
        fields = [*model._meta.local_fields, *model._meta.local_many_to_many]
        declare_field_names([name for field in fields for name in (field.name, field.attname)])
    return [app.name for app in registry.get_app_configs() if not app.name.startswith("django.")]


source_names = SourceNameIndex()
