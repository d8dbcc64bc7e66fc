"""Writes the text of LLVM functions whose vectors are explicit.

Equal instructions are written once, and in a loop nest each goes in the outermost loop that it
can. So LLVM need run almost no passes, which is most of why kernels compile quickly.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lowering.native.program import BOOL, INT32, INT64

POINTER = np.dtype(object)

_FLOAT_TESTS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}


def type_name(dtype: np.dtype, lanes: int = 1) -> str:
    if dtype.kind == "f":
        element = "float" if dtype.itemsize == 4 else "double"
    else:
        element = {"b": "i1", "O": "ptr"}.get(dtype.kind, f"i{8 * dtype.itemsize}")
    return element if lanes == 1 else f"<{lanes} x {element}>"


def type_suffix(dtype: np.dtype, lanes: int) -> str:
    """How the name of an intrinsic spells a type."""
    element = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else type_name(dtype)
    return element if lanes == 1 else f"v{lanes}{element}"


def literal(number: Any, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    if dtype.kind == "b":
        return "true" if number else "false"
    half = 1 << (8 * dtype.itemsize - 1)
    return str((int(number) + half) % (2 * half) - half)


@dataclass(frozen=True, slots=True)
class Reg:
    """A scalar or a vector in a function. Its operators write instructions there."""

    code: Function = field(compare=False, repr=False)
    name: str
    dtype: np.dtype
    lanes: int = 1
    depth: int = field(default=0, compare=False)

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def spread(self, lanes: int) -> Reg:
        """A scalar in each of `lanes` lanes. A vector stays as it is."""
        if self.lanes == lanes:
            return self
        assert self.lanes == 1, f"{self} does not have {lanes} lanes"
        if not self.name.startswith("%"):
            return Reg(self.code, f"splat ({self})", self.dtype, lanes)
        vector = type_name(self.dtype, lanes)
        text = f"insertelement {vector} poison, {self}, i32 0"
        first = self.code.pure(text, self.dtype, lanes, self, cost=0)
        text = f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.code.pure(text, self.dtype, lanes, first, cost=0)

    def pick(self, lanes: Sequence[int], other: Reg | None = None) -> Reg:
        """The lanes listed, counting on into `other`. A lane of -1 is left undefined."""
        lanes = list(lanes)
        if other is None and (self.lanes == 1 or lanes == list(range(self.lanes))):
            return self.spread(len(lanes))
        if other is None and len(lanes) == 1:
            return self.code.pure(f"extractelement {self}, i32 {lanes[0]}", self.dtype, 1, self)
        mask = ", ".join("i32 poison" if lane < 0 else f"i32 {lane}" for lane in lanes)
        second = other or Reg(self.code, "poison", self.dtype, self.lanes)
        text = f"shufflevector {self}, {second}, <{len(lanes)} x i32> <{mask}>"
        return self.code.pure(text, self.dtype, len(lanes), self, second)

    def lane(self, lane: Reg) -> Reg:
        if self.lanes == 1:
            return self
        return self.code.pure(f"extractelement {self}, {lane}", self.dtype, 1, self, lane)

    def with_lane(self, lane: Reg, scalar: Reg) -> Reg:
        if self.lanes == 1:
            return scalar
        text = f"insertelement {self}, {scalar}, {lane}"
        return self.code.pure(text, self.dtype, self.lanes, self, scalar, lane)

    def cast(self, instruction: str, dtype: np.dtype) -> Reg:
        text = f"{instruction} {self} to {type_name(dtype, self.lanes)}"
        return self.code.pure(text, dtype, self.lanes, self)

    def viewed_as(self, dtype: np.dtype) -> Reg:
        """The same bits, as another type of the same width."""
        if type_name(dtype) == type_name(self.dtype):
            return Reg(self.code, self.name, dtype, self.lanes, self.depth)
        return self.cast("bitcast", dtype)

    def resized(self, dtype: np.dtype) -> Reg:
        """An integer or a boolean as an integer of another width."""
        if self.dtype == BOOL or dtype.itemsize > self.dtype.itemsize:
            return self.cast("sext" if self.dtype.kind == "i" else "zext", dtype)
        if dtype.itemsize < self.dtype.itemsize:
            return self.cast("trunc", dtype)
        return self.viewed_as(dtype)

    def like(self, other: Any) -> Reg:
        """`other` if it is a register, or else that number in this one's element type."""
        return other if isinstance(other, Reg) else self.code.constant(other, self.dtype)

    def binary(self, instruction: str, other: Any, dtype: np.dtype | None = None) -> Reg:
        first, second = _matched(self, self.like(other))
        text = f"{instruction} {first}, {second.name}"
        return self.code.pure(
            text, self.dtype if dtype is None else dtype, first.lanes, first, second
        )

    def compare(self, test: str, other: Any) -> Reg:
        if self.dtype.kind == "f":
            return self.binary(f"fcmp {_FLOAT_TESTS.get(test, test)}", other, BOOL)
        sign = "" if test in ("eq", "ne") else "s" if self.dtype.kind == "i" else "u"
        return self.binary(f"icmp {sign}{test}", other, BOOL)

    def is_nan(self) -> Reg:
        return self.compare("uno", self)

    def select(self, if_true: Any, if_false: Any) -> Reg:
        model = if_true if isinstance(if_true, Reg) else if_false
        first, second = _matched(model.like(if_true), model.like(if_false))
        lanes = max(self.lanes, first.lanes)
        text = f"select {self}, {first.spread(lanes)}, {second.spread(lanes)}"
        return self.code.pure(text, first.dtype, lanes, self, first, second)

    def intrinsic(self, name: str, *others: Any, flag: str = "") -> Reg:
        """Calls an intrinsic whose operands and result have this one's type."""
        operands = _matched(self, *map(self.like, others))
        lanes = operands[0].lanes
        arguments = [*operands, self.code.constant(False, BOOL)] if flag else operands
        name = f"llvm.{name}.{type_suffix(self.dtype, lanes)}"
        return self.code.call(name, arguments, self.dtype, lanes)

    def _arithmetic(self, name: str, other: Any) -> Reg:
        # XLA also lets a product and a sum become one fused instruction.
        return self.binary(f"f{name} contract" if self.dtype.kind == "f" else name, other)

    def __add__(self, other: Any) -> Reg:
        return self._arithmetic("add", other)

    def __sub__(self, other: Any) -> Reg:
        return self._arithmetic("sub", other)

    def __rsub__(self, other: Any) -> Reg:
        return self.like(other) - self

    def __mul__(self, other: Any) -> Reg:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Any) -> Reg:
        return self.binary("fdiv", other)

    def __neg__(self) -> Reg:
        if self.dtype.kind == "f":
            return self.code.pure(f"fneg {self}", self.dtype, self.lanes, self)
        return 0 - self

    def __and__(self, other: Any) -> Reg:
        return self.binary("and", other)

    def __or__(self, other: Any) -> Reg:
        return self.binary("or", other)

    def __xor__(self, other: Any) -> Reg:
        return self.binary("xor", other)

    def __invert__(self) -> Reg:
        return self ^ -1

    def __lshift__(self, other: Any) -> Reg:
        return self.binary("shl", other)

    def __rshift__(self, other: Any) -> Reg:
        return self.binary("ashr" if self.dtype.kind == "i" else "lshr", other)


def _matched(*registers: Reg) -> list[Reg]:
    lanes = max(register.lanes for register in registers)
    return [register.spread(lanes) for register in registers]


@dataclass(frozen=True)
class Variable:
    """A register that can be assigned again. LLVM turns its stack slot into phi nodes."""

    slot: Reg
    dtype: np.dtype
    lanes: int

    def get(self) -> Reg:
        text = f"load {type_name(self.dtype, self.lanes)}, {self.slot}"
        return self.slot.code.ordered(text, self.dtype, self.lanes, cost=0)

    def set(self, value: Reg) -> None:
        self.slot.code.write(f"store {value.spread(self.lanes)}, {self.slot}")


@dataclass
class _Level:
    """The function's top level, or one loop or branch that is still being written."""

    trips: float
    lines: list[str] = field(default_factory=list)
    written: list[str] = field(default_factory=list)


class Function:
    """One function that takes pointers, under construction.

    Args:
        vector_bytes: The width of the machine's vector registers.
        is_nest: Whether it is a nest of counted loops, which does not write what it reads. Its
            loads can then be shared, and anything can be moved out of a loop.
    """

    def __init__(self, vector_bytes: int, is_nest: bool) -> None:
        self.vector_bytes = vector_bytes
        self.is_nest = is_nest
        self.cost = 0.0
        """Roughly how many machine instructions a call runs."""
        self.parameters: list[Reg] = []
        self.declarations: set[str] = set()
        self._levels = [_Level(1)]
        self._slots: list[str] = []
        self._written: dict[str, Reg] = {}
        self._names = 0

    def fresh(self, prefix: str = "%v") -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def parameter(self, dtype: np.dtype = POINTER, lanes: int = 1) -> Reg:
        self.parameters.append(Reg(self, f"%p{len(self.parameters)}", dtype, lanes))
        return self.parameters[-1]

    def constant(self, number: Any, dtype: np.dtype) -> Reg:
        return Reg(self, literal(number, dtype), dtype)

    def constants(self, numbers: Sequence[Any] | np.ndarray, dtype: np.dtype = INT32) -> Reg:
        """A vector, or a scalar if the numbers are all alike."""
        literals = [literal(number, dtype) for number in numbers]
        if len(set(literals)) == 1:
            return Reg(self, literals[0], dtype)
        element = type_name(dtype)
        text = ", ".join(f"{element} {number}" for number in literals)
        return Reg(self, f"<{text}>", dtype, len(literals))

    def undefined(self, dtype: np.dtype, lanes: int) -> Reg:
        return Reg(self, "poison", dtype, lanes)

    def pure(self, text: str, dtype: np.dtype, lanes: int, *operands: Reg, cost: float = 1) -> Reg:
        """An instruction whose result depends on `operands` alone."""
        earlier = self._written.get(text)
        if earlier is not None:
            return earlier if earlier.dtype == dtype else earlier.viewed_as(dtype)
        depth = len(self._levels) - 1
        if self.is_nest:
            depth = max(operand.depth for operand in operands)
        self._written[text] = result = self._add(text, dtype, lanes, depth, cost)
        self._levels[depth].written.append(text)
        return result

    def ordered(self, text: str, dtype: np.dtype, lanes: int = 1, cost: float = 1) -> Reg:
        """An instruction that stays where it is written."""
        return self._add(text, dtype, lanes, len(self._levels) - 1, cost)

    def _add(self, text: str, dtype: np.dtype, lanes: int, depth: int, cost: float) -> Reg:
        result = Reg(self, self.fresh(), dtype, lanes, depth)
        level = self._levels[depth]
        level.lines.append(f"{result.name} = {text}")
        self.cost += cost * level.trips * -(-lanes * dtype.itemsize // self.vector_bytes)
        return result

    def write(self, line: str, cost: float = 0) -> None:
        self._levels[-1].lines.append(line)
        self.cost += cost * self._levels[-1].trips

    def declared(self, name: str, arguments: Sequence[Reg], result: str) -> str:
        """Declares an outside function, and gives the text of a call to it."""
        types = ", ".join(argument.type for argument in arguments)
        self.declarations.add(f"declare {result} @{name}({types})")
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def call(self, name: str, arguments: Sequence[Reg], dtype: np.dtype, lanes: int = 1) -> Reg:
        """Calls an intrinsic, or a function of the C library, that has no effects."""
        text = self.declared(name, arguments, type_name(dtype, lanes))
        return self.pure(text, dtype, lanes, *arguments)

    def stack_slot(self, dtype: np.dtype, lanes: int = 1) -> Reg:
        slot = Reg(self, self.fresh(), POINTER)
        self._slots.append(f"{slot.name} = alloca {type_name(dtype, lanes)}")
        return slot

    def variable(self, dtype: np.dtype, lanes: int, start: Reg | None = None) -> Variable:
        variable = Variable(self.stack_slot(dtype, lanes), dtype, lanes)
        if start is not None:
            variable.set(start)
        return variable

    def label(self, name: str) -> None:
        self.write(f"{name}:")

    def jump(self, target: str) -> None:
        self.write(f"br label %{target}")

    def branch(self, condition: Reg, if_true: str, if_false: str) -> None:
        self.write(f"br {condition}, label %{if_true}, label %{if_false}", cost=1)

    @contextlib.contextmanager
    def scope(self, trips: float = 1) -> Iterator[None]:
        """Code that may not run, so that what follows cannot use its registers."""
        self._levels.append(_Level(self._levels[-1].trips * trips))
        yield
        level = self._levels.pop()
        for text in level.written:
            del self._written[text]
        self._levels[-1].lines += level.lines

    @contextlib.contextmanager
    def provided(self, condition: Reg) -> Iterator[None]:
        inside, after = self.fresh("then"), self.fresh("after")
        self.branch(condition, inside, after)
        with self.scope():
            self.label(inside)
            yield
            self.jump(after)
        self.label(after)

    @contextlib.contextmanager
    def loop(self, trips: int, step: int = 1) -> Iterator[Reg]:
        """Runs `trips` times, which is at least once, counting up from zero by `step`."""
        counter = self.variable(INT64, 1, self.constant(0, INT64))
        top, done = self.fresh("loop"), self.fresh("done")
        with self.scope(trips):
            self.jump(top)
            self.label(top)
            count = counter.get()
            yield count
            following = count.binary("add nuw nsw", step)
            counter.set(following)
            self.branch(following.compare("lt", trips * step), top, done)
            self.label(done)

    @contextlib.contextmanager
    def between(self, first: Reg, end: Reg) -> Iterator[Reg]:
        """Counts from `first` up to `end`, perhaps not at all. A nest cannot hold this."""
        counter = self.variable(INT64, 1, first)
        top, done = self.fresh("loop"), self.fresh("done")
        self.branch(first.compare("lt", end), top, done)
        with self.scope():
            self.label(top)
            count = counter.get()
            yield count
            counter.set(count + 1)
            self.branch((count + 1).compare("lt", end), top, done)
        self.label(done)

    def body(self) -> str:
        """The text from the list of parameters on."""
        lines = "\n".join([*self._slots, *self._levels[0].lines])
        return f"({', '.join(map(str, self.parameters))}) #0 {{\n{lines}\n}}"
