"""Finds the instructions of a function that could change an object, and their operands.

`sys.monitoring` does not expose the value stack. So one pass over the bytecode simulates it with
expressions, which `references` evaluates when the instruction is about to run.
"""

import dis
import inspect
import sys
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import reduce
from types import CodeType
from typing import Any


@dataclass(frozen=True, slots=True)
class Constant:
    value: Any


@dataclass(frozen=True, slots=True)
class Local:
    name: str


@dataclass(frozen=True, slots=True)
class Global:
    name: str


@dataclass(frozen=True, slots=True)
class Import:
    name: str  # with a leading dot for each relative level


@dataclass(frozen=True, slots=True)
class Attribute:
    base: Expression
    name: str


@dataclass(frozen=True, slots=True)
class Item:
    base: Expression
    key: Expression


@dataclass(frozen=True, slots=True)
class Call:
    function: Expression
    args: tuple[Expression, ...]  # the keyword arguments' values come last
    keywords: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class IfTruthy:
    """The result of `operand or ...`."""

    operand: Expression


@dataclass(frozen=True, slots=True)
class Condition:
    """A test of whether `operand` is set, such as `bool(operand)` or `operand == None`."""

    operand: Expression
    is_true_if_unset: bool


NEW = Constant(sentinel("NEW"))  # an object that the function has just created
NAMESPACE = Global("globals()")

type Expression = (
    Constant | Local | Global | Import | Attribute | Item | Call | IfTruthy | Condition | None
)


class Operation(Enum):
    STORE = auto()
    DELETE = auto()
    UPDATE = auto()  # an in-place operator
    SUBSCRIPT = auto()  # which inserts a missing key into a `defaultdict`
    ITERATE = auto()
    CALL = auto()


@dataclass(slots=True, eq=False)
class Site:
    operation: Operation
    target: Expression = None
    value: Expression = None
    is_classified: bool = False


@dataclass(slots=True)
class Analysis:
    """
    Attributes:
        sites: The instructions to check, by offset.
        reads: The variables, attributes and items that the function loads.
        definitions: What it assigns to each local variable.
        tests: Each expression that it tests, with the lines that run if that is unset.
        memos: The targets that it both searches and stores, with the lines that compute one.
    """

    sites: dict[int, Site] = field(default_factory=dict)
    reads: dict[Expression, None] = field(default_factory=dict)
    returns: list[Expression] = field(default_factory=list)
    callees: list[Expression] = field(default_factory=list)
    definitions: dict[str, list[Expression]] = field(default_factory=dict)
    tests: list[tuple[Expression, range]] = field(default_factory=list)
    memos: list[tuple[Expression, range | None]] = field(default_factory=list)
    stored_keys: set[object] = field(default_factory=set)
    calls_join: bool = False


_NO_RESULT = (
    *("POP_", "STORE_", "DELETE_", "JUMP_", "LIST_", "DICT_", "SET_ADD", "SET_UPDATE", "MAP_ADD"),
    *("NOP", "NOT_TAKEN", "END_FOR", "EXTENDED_ARG", "RESUME", "MAKE_CELL", "COPY_FREE_VARS"),
)
_BLOCK_ENDS = ("JUMP_", "RETURN_VALUE", "RAISE_VARARGS", "RERAISE")
_CONSUMING_METHODS = frozenset({"extend", "join", "union", "update"})
_STORING_METHODS = frozenset({"put", "set", "setdefault", "update"})
_CONSTRUCTORS = frozenset({"bytearray", "dict", "list", "set", "sorted"})


def get_base(expression: Expression) -> Expression:
    return expression.base if isinstance(expression, Attribute | Item) else None


def pack_tuple(*items: object) -> tuple[object, ...]:
    return items


def concatenate(*parts: str) -> str:
    return "".join(parts)


_BUILDERS: dict[str, Any] = {
    "BUILD_TUPLE": pack_tuple,
    "BUILD_STRING": concatenate,
    "FORMAT_SIMPLE": format,
}


def _simplify_call(call: Call) -> Expression:
    match call:
        case Call(Global("globals"), ()):
            return NAMESPACE
        case Call(Global("type" | "vars" as name), (base,)):
            return Attribute(base, "__class__" if name == "type" else "__dict__")
        case Call(Global("getattr" | "hasattr"), (base, Constant(str(name)), *_)):
            return Attribute(base, name)
        case Call(Attribute(base, "get" | "setdefault"), (key, *_)):
            return Item(base, key)
        case Call(Attribute(base, "values"), ()):  # for its items
            return Call(Constant(iter), (base,))
        case Call(Global(name)) if name in _CONSTRUCTORS:
            return NEW
    return call


class _Analyzer:
    def __init__(self, code: CodeType) -> None:
        self._code, self._analysis = code, Analysis()
        self._stack: list[Expression] = []
        self._jump_stacks: dict[int, list[Expression]] = {}
        self._offset = 0
        self._iterated: Expression = None
        self._updated: Expression = None  # by the latest in-place operator
        self._augmented: set[int] = set()  # the offsets of such operators' stores
        self._lines: dict[int, int] = {}  # by offset
        # The variables that can hold an object which the function did not create.
        arguments = inspect.getargs(code)
        self._aliases = {*arguments.args, arguments.varargs, arguments.varkw}
        self._aliases.update(code.co_cellvars, code.co_freevars)
        self._searched: set[Expression] = set()  # containers in which it looks up a key

    def analyze(self) -> Analysis:
        instructions, is_reachable = list(dis.get_instructions(self._code)), True
        self._lines = {item.offset: item.line_number or 0 for item in instructions}
        for instruction in instructions:
            self._offset, name = instruction.offset, instruction.opname
            self._merge_stacks(is_reachable)
            if instruction.jump_target is not None:
                self._record_jump(instruction)
            self._execute(instruction)
            is_reachable = not name.startswith(_BLOCK_ENDS)
        self._finish_sites()
        first, *rest = self._code.co_qualname.split(".")  # the function's defaults may hold state
        self._analysis.reads[reduce(Attribute, rest, Global(first))] = None  # type: ignore[arg-type]
        return self._analysis

    def _merge_stacks(self, is_reachable: bool) -> None:
        other = self._jump_stacks.get(self._offset)
        if not is_reachable:
            self._stack = list(other or ())
        elif other is not None:
            pairs = zip(reversed(other), reversed(self._stack), strict=False)
            merged = [old if old == new or type(old) is IfTruthy else None for old, new in pairs]
            self._stack = merged[::-1]

    def _record_jump(self, instruction: dis.Instruction) -> None:
        name, target, stack = instruction.opname, instruction.jump_target or 0, self._stack.copy()
        if name.startswith("POP_") and stack:
            operand = stack.pop()
            if "NONE" in name:
                self._add_test(operand, target, jumps_if_unset="NOT" not in name)
            elif type(operand) is Condition:
                is_unset = operand.is_true_if_unset == ("TRUE" in name)
                self._add_test(operand.operand, target, jumps_if_unset=is_unset)
                if "TRUE" in name and operand.operand and stack[-1:] == [operand.operand]:
                    stack[-1] = IfTruthy(operand.operand)
        self._jump_stacks[target] = stack

    def _add_test(self, operand: Expression, target: int, *, jumps_if_unset: bool) -> None:
        """It uses lines, since the compiler moves a block's exception handlers to the end."""
        if type(operand) is Local:
            operand = self._analysis.definitions.get(operand.name, [None])[-1]
        line, target_line = self._lines[self._offset], self._lines[target]
        if jumps_if_unset:
            lines = range(target_line, sys.maxsize)
        else:
            lines = range(line, target_line if target_line > line else sys.maxsize)
        if isinstance(operand, Global | Attribute | Item):
            self._analysis.tests.append((operand, lines))

    def _pop(self, count: int) -> list[Expression]:
        """An exception handler starts with an empty stack, so missing operands are unknown."""
        missing: list[Expression] = [None] * (count - len(self._stack))
        start = max(len(self._stack) - count, 0)
        operands, self._stack[start:] = missing + self._stack[start:], []
        return operands

    def _push(self, expression: Expression, count: int = 1) -> None:
        """Push `expression`, and pad it to `count` entries, as for a method's `self`."""
        if isinstance(expression, Global | Attribute | Item):
            self._analysis.reads[expression] = None
        self._stack += [expression, None][:count]

    def _add_site(self, operation: Operation, target: Expression, value: Expression = None) -> None:
        self._analysis.sites[self._offset] = Site(operation, target, value)

    def _add_change(self, name: str, target: Expression) -> None:
        if name.startswith("STORE_"):
            self._add_site(Operation.STORE, target, *self._pop(1))
            if target is not None and target == self._updated:
                self._augmented.add(self._offset)
        else:
            self._add_site(Operation.DELETE, target)

    def _execute(self, instruction: dis.Instruction) -> None:
        name, argument = instruction.opname, instruction.argval
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        match name:
            case "LOAD_CONST" | "LOAD_SMALL_INT" | "LOAD_COMMON_CONSTANT":
                self._push(Constant(argument))
            case "LOAD_GLOBAL":
                self._push(Global(argument), effect)
            case "LOAD_ATTR":
                [base] = self._pop(1)
                if type(base) is Call:  # `Order().names` may be the variable `Order.names`
                    self._analysis.reads[Attribute(base.function, argument)] = None
                self._push(Attribute(base, argument), effect + 1)
            case "IMPORT_NAME":
                self._execute_import(argument, *self._pop(2))
            case "IMPORT_FROM":
                self._stack += (module := self._pop(1))
                self._push(Attribute(module[0], argument))
            case "COPY" | "SWAP":
                operands = self._pop(argument)
                if name == "SWAP":
                    operands[0], operands[-1] = operands[-1], operands[0]
                self._stack += operands + operands[:effect]
            case "TO_BOOL":
                [operand] = self._pop(1)
                self._push(operand if type(operand) is Condition else Condition(operand, False))
            case "COMPARE_OP" | "IS_OP":
                left, right = self._pop(2)
                is_equality = instruction.argrepr in ("is", "==", "bool(==)")
                is_test = name == "IS_OP" or right == Constant(None)
                self._push(Condition(left, is_equality) if is_test else None)
            case "FOR_ITER":
                self._push(Item(self._iterated, None))
            case "BUILD_TUPLE" | "BUILD_STRING" | "FORMAT_SIMPLE":
                self._push(Call(Constant(_BUILDERS[name]), tuple(self._pop(1 - effect))))
            case "STORE_GLOBAL" | "DELETE_GLOBAL":
                self._add_change(name, Global(argument))
            case "STORE_DEREF" | "DELETE_DEREF" if argument in self._code.co_freevars:
                self._add_change(name, Local(argument))
            case "STORE_ATTR" | "DELETE_ATTR":
                self._add_change(name, Attribute(self._pop(1)[0], argument))
            case "STORE_SUBSCR" | "DELETE_SUBSCR":
                self._add_change(name, Item(*self._pop(2)))
            case "STORE_SLICE":
                self._add_change(name, Item(self._pop(3)[0], None))
            case "BINARY_OP" | "CONTAINS_OP":
                self._execute_operator(instruction.argrepr, *self._pop(2))
            case "GET_ITER" | "UNPACK_SEQUENCE" | "UNPACK_EX" | "LIST_EXTEND" | "SET_UPDATE":
                [self._iterated] = self._pop(1)
                self._add_site(Operation.ITERATE, self._iterated)
                self._stack += [None] * (effect + 1)
            case "CALL" | "CALL_KW" | "CALL_FUNCTION_EX":
                function, _, *args = self._pop(1 - effect)
                has_keywords = name == "CALL_KW" and type(args[-1]) is Constant
                keywords = args[-1].value if has_keywords else ()  # type: ignore[union-attr]
                self._execute_call(Call(function, tuple(args[: argument or 0]), keywords))
            case "RETURN_VALUE":
                self._analysis.returns += self._pop(1)
            case _ if "_FAST" in name or name in ("LOAD_DEREF", "LOAD_NAME"):
                self._execute_local(name, argument if type(argument) is tuple else (argument,))
            case _ if name.startswith(_NO_RESULT):
                self._pop(-effect)
            case _ if name.startswith(("BUILD_", "PUSH_")):
                self._pop(1 - effect)
                self._push(NEW)
            case _:
                popped = self._pop(max(1 - effect, 1))
                self._stack += [None] * (len(popped) + effect)

    def _execute_import(self, name: str, level: Expression, names: Expression) -> None:
        dots = "." * level.value if type(level) is Constant else ""
        self._push(Import(name.partition(".")[0] if names == Constant(None) else dots + name))

    def _execute_local(self, opname: str, names: tuple[str, ...]) -> None:
        """One instruction may combine two, as in `STORE_FAST_LOAD_FAST`."""
        verbs = [word for word in opname.split("_") if word in ("LOAD", "STORE")]
        for verb, name in zip(verbs, names, strict=False):
            if verb == "LOAD":
                self._push(Local(name))
            elif type(value := self._pop(1)[0]) is not Constant:
                self._aliases.add(name)
                self._analysis.definitions.setdefault(name, []).append(value)

    def _execute_operator(self, symbol: str, left: Expression, right: Expression) -> None:
        if symbol == "[]":
            self._add_site(Operation.SUBSCRIPT, Item(left, right))
            self._searched.add(left)
        elif symbol.endswith("="):
            self._add_site(Operation.UPDATE, left)
            self._updated = left
        elif symbol.endswith("in"):
            self._searched.add(right)
        self._push(Item(left, right) if symbol == "[]" else NEW)

    def _execute_call(self, call: Call) -> None:
        self._add_site(Operation.CALL, call)
        self._analysis.callees.append(call.function)
        if type(call.function) is Attribute and len(call.args) == len(call.keywords):
            self._analysis.calls_join |= call.function.name == "join"
        self._push(result := _simplify_call(call))
        if type(result) is Item:
            self._searched.add(result.base)

    def _is_new(self, expression: Expression) -> bool:
        if type(expression) is Local:
            return (
                expression.name in self._code.co_varnames and expression.name not in self._aliases
            )
        return type(expression) is Constant

    def _finish_sites(self) -> None:
        """Remove the sites that can only change a new object, and find the memos."""
        analysis, tests = self._analysis, dict(self._analysis.tests)
        for offset, site in list(analysis.sites.items()):
            match site:
                case Site(target=Call(Attribute(base, name), args)):
                    is_inert = name not in _CONSUMING_METHODS or all(map(self._is_new, args))
                    if self._is_new(base) and is_inert:
                        del analysis.sites[offset]
                    elif name in _STORING_METHODS and base in self._searched:
                        analysis.memos.append((Item(base, None), None))
                case Site(Operation.UPDATE | Operation.ITERATE, target):
                    if target is None or self._is_new(target):
                        del analysis.sites[offset]
                case Site(target=target) if self._is_new(get_base(target)):
                    del analysis.sites[offset]
                case Site(Operation.STORE, Item(base, key)):
                    analysis.stored_keys.add(key.value if type(key) is Constant else None)
                    if base in self._searched and offset not in self._augmented:
                        analysis.memos.append((site.target, None))
                case Site(Operation.STORE, Global(name) | Attribute(_, name), value):
                    analysis.stored_keys.add(name)
                    is_computed = value != Constant(None) and offset not in self._augmented
                    if site.target in tests and is_computed:
                        analysis.memos.append((site.target, tests[site.target]))


def analyze_code(code: CodeType) -> Analysis:
    return _Analyzer(code).analyze()
