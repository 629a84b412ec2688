"""The registry merges handlers by precedence, and loads each library's on first use."""

import sys

import pytest
from support import run_python

from shadowflow._values.copy.copier import Copier, create_placeholder, share_original
from shadowflow._values.registry import TypeHandler, TypeRegistry


class Base:
    pass


class Derived(Base):
    pass


def test_handlers_are_merged_by_operation_and_precedence():
    registry = TypeRegistry()
    default = registry[Derived]
    registry.register({Derived: TypeHandler(str, "Derived", copy=create_placeholder)})
    registry.register({Derived: TypeHandler(copy=share_original), Base: TypeHandler(repr)})
    assert registry[Derived][:4] == (str, "Derived", False, share_original)
    assert registry[Derived].serialize.func is default.serialize.func
    registry.register({Base: TypeHandler(ascii)}, is_user=True)
    registry.register({Derived: TypeHandler(format)})
    assert registry[Derived][:4] == (ascii, None, False, share_original)


@pytest.mark.parametrize("lazy_imports", ["normal", "all"])
def test_library_handlers_load_on_first_use(lazy_imports):
    run_python(
        """
        import sys
        from shadowflow._values.snapshot import canonicalize
        assert canonicalize({1}) == "set(1)"
        assert "shadowflow.integrations" not in sys.modules and "werkzeug" not in sys.modules
        from werkzeug import Response
        assert canonicalize(Response("a")) == canonicalize(Response("a"))
        assert canonicalize(Response("a")) != canonicalize(Response("b"))
        """,
        env={"PYTHON_LAZY_IMPORTS": lazy_imports},
    )


@pytest.mark.parametrize("value", [abs, lambda a=1, *, b="b": a, (1, "a", None)])
def test_immutable_function_or_arguments_are_shared_in_few_calls(value):
    events, copier = [], Copier()
    sys.setprofile(lambda _frame, event, _arg: events.append(event))
    try:
        copy = copier.begin_copy(value)
    finally:
        sys.setprofile(None)
    assert copy is value
    assert events.count("call") <= 3
