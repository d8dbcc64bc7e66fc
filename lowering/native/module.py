"""The LLVM module of a program: its control flow, its inline steps and the nests that it calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lowering.native import memory, nests, reductions
from lowering.native.buffers import Buffers
from lowering.native.copies import insert_copies
from lowering.native.evaluation import Evaluator, Stored
from lowering.native.fusion import Step, fuse, most_in_register
from lowering.native.layouts import Layouts
from lowering.native.llvm import POINTER, Function, Reg, Variable
from lowering.native.program import BOOL, BYTE, Block, Op, Value, viewed
from lowering.native.sections import Sections

ENTRY = "run"
"""`i1 run(ptr table, ptr scratch)`, which gives true if it bailed out. The table points to each
argument and then to each result."""


class Plan:
    """Everything that is decided about `program` before its code is written.

    Args:
        outer_strides: If the program works on one tile of larger arrays, their strides, for each
            argument and then each result.
        shared_results: The results of which another tile may write the same elements meanwhile.
    """

    def __init__(
        self,
        program: Block,
        vector_bytes: int,
        outer_strides: Sequence[tuple[int, ...]] | None = None,
        shared_results: Sequence[int] = (),
    ) -> None:
        self.program, self.vector_bytes = program, vector_bytes
        self.small = most_in_register(vector_bytes)
        self.may_bail = any(op.kind == "bail" for op in program.walk())
        insert_copies(program)
        self.layouts = Layouts(program, vector_bytes)
        boundary = [*program.parameters, *program.results]
        self._outer = dict(zip(boundary, outer_strides or (), strict=False))
        self.steps = fuse(program, self.layouts, vector_bytes)
        self.sections = Sections(program, self.steps, self.small)
        self.buffers = Buffers(
            program,
            self.steps,
            self.sections.in_memory,
            self.layouts.strides,
            small=self.small,
            write_only={program.results[number] for number in shared_results},
            may_overwrite_arguments=outer_strides is None and not self.may_bail,
        )
        # Whatever is worked on in a result's buffer lies as the result does.
        of_results = {self.buffers[x]: self._outer[x] for x in program.results if x in self._outer}
        for value in self.sections.in_memory:
            if strides := of_results.get(self.buffers[value]):
                self._outer[value] = strides

    def strides(self, value: Value) -> tuple[int, ...]:
        """The strides of `value` in its buffer."""
        return self._outer.get(value) or self.layouts.strides(value)


class Module:
    """The text of functions and constants. Functions that are alike are kept once."""

    def __init__(self) -> None:
        self._functions: dict[str, str] = {}
        self._constants: dict[bytes, str] = {}
        self._lines: list[str] = []
        self._declarations: set[str] = set()

    def define(self, code: Function, result: str, name: str | None = None) -> str:
        body = code.body()
        if body not in self._functions:
            self._functions[body] = name or f"f{len(self._functions)}"
            linkage = "" if name else "internal "
            self._lines.append(f"define {linkage}{result} @{self._functions[body]}{body}")
            self._declarations |= code.declarations
        return self._functions[body]

    def constant(self, data: np.ndarray) -> str:
        content = data.tobytes()
        if content not in self._constants:
            self._constants[content] = name = f"@c{len(self._constants)}"
            escaped = "\\" + content.hex("\\")
            self._lines.append(
                f'{name} = private constant [{len(content)} x i8] c"{escaped}", align 64'
            )
        return self._constants[content]

    def text(self) -> str:
        attributes = 'attributes #0 = { nounwind noinline "no-builtins" }'
        return "\n".join([*self._lines, *sorted(self._declarations), attributes])


def write_program(module: Module, plan: Plan) -> None:
    writer = _Writer(module, plan)
    writer.block(plan.program)
    writer.finish(ENTRY)


@dataclass
class _Nest:
    """A function for one step, and the values whose buffers it is called with."""

    code: Function
    values: list[Value]


class _Writer:
    """Writes one function that runs steps."""

    def __init__(self, module: Module, plan: Plan) -> None:
        self._module, self._plan = module, plan
        self._code = Function(plan.vector_bytes, is_nest=False)
        self._table, self._scratch = self._code.parameter(), self._code.parameter()
        self._registers: dict[Value, Reg] = {}

    def finish(self, name: str | None = None) -> str:
        self._code.write("ret i1 false\nbailed:\nret i1 true")
        return self._module.define(self._code, "i1", name)

    def block(self, block: Block) -> None:
        if block not in self._plan.sections.cut:
            self.steps(self._plan.steps[block])
            return
        for section in self._plan.sections.cut[block]:
            writer = _Writer(self._module, self._plan)
            writer.steps(section.steps)
            call = f"call i1 @{writer.finish()}({self._table}, {self._scratch})"
            onward = self._code.fresh("onward")
            self._code.branch(self._code.ordered(call, BOOL), "bailed", onward)
            self._code.label(onward)

    def steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if step.op.kind == "while":
                self._loop(step.op)
            elif step.op.kind == "case":
                self._case(step.op)
            elif step.op.kind == "bail":
                self._code.jump("bailed")
                self._code.label(self._code.fresh("unreached"))
            elif not step.outputs[0].size:
                continue  # an empty result
            elif step.is_inline:
                self._inline(step)
            else:
                self._call_nest(step)

    def _pointer(self, value: Value) -> Reg:
        if value.kind == "constant":
            data = value.detail.transpose(self._plan.layouts.order(value))
            return Reg(self._code, self._module.constant(data), POINTER)
        buffer = self._plan.buffers[value]
        if buffer.slot is None:
            return memory.advanced(self._scratch, BYTE, buffer.offset)
        entry = memory.advanced(self._table, POINTER, buffer.slot)
        return memory.read(entry, POINTER, is_unchanging=True)

    def _in_buffer(self, value: Value) -> Stored:
        return Stored(self._pointer(value), self._plan.strides(value))

    def _stored(self, value: Value) -> Stored:
        if value in self._registers:
            return Stored(self._registers[value], self._plan.layouts.strides(value))
        return self._in_buffer(value)

    def _whole(self, value: Value) -> Reg:
        """A small value that a step has stored, in one register."""
        index = nests.everywhere(value.shape, self._plan.layouts.strides(value))
        return Evaluator(self._code, self._stored).at(value, index)

    def _keep(self, value: Value, register: Reg) -> None:
        self._registers[value] = register = register.spread(value.size)
        if value in self._plan.sections.in_memory:
            index = nests.everywhere(value.shape, self._plan.layouts.strides(value))
            nests.store_at(self._in_buffer(value), register, index)

    def _inline(self, step: Step) -> None:
        def find(value: Value) -> Stored | None:
            if value in step.addresses:
                return self._in_buffer(value)
            return self._stored(value) if value in step.reads else None

        op, evaluator = step.op, Evaluator(self._code, find)
        first = op.outputs[0]
        strides = self._plan.layouts.strides(first)
        if op.kind == "scatter":
            nests.scatter_nest(evaluator, op, self._in_buffer(first), is_inline=True)
            return
        if op.kind == "reduce":
            results = reductions.reduce_in_registers(evaluator, op, strides)
            order = nests.everywhere(first.shape, strides)
            results = [
                self._relaid(x, order, value) for x, value in zip(results, op.outputs, strict=True)
            ]
        elif op.kind == "assemble":
            results = [nests.assemble_in_register(evaluator, op, strides)]
        else:
            results = [evaluator.at(first, nests.everywhere(first.shape, strides))]
        for value, result in zip(op.outputs, results, strict=True):
            self._keep(value, result)

    def _relaid(self, register: Reg, index: nests.Index, value: Value) -> Reg:
        """`register`, whose lanes are at `index`, in the order of `value`'s layout."""
        places = np.atleast_1d(index.flat(self._plan.layouts.strides(value)).fixed)
        return register.spread(value.size).pick(np.argsort(places).tolist())

    def _call_nest(self, step: Step) -> None:
        op, buffers = step.op, self._plan.buffers
        read = {buffers[value] for value in step.reads if value.kind != "constant"}
        is_in_place = any(buffers[value] in read for value in step.outputs)
        if op.kind == "copy" and is_in_place and op.inputs[0] in step.reads:
            return
        if op.kind == "reduce":
            nest = self._best_reduction(step)
        elif op.kind == "scatter":
            nest = self._nest(step, lambda at, to: nests.scatter_nest(at, op, to[0], False))
        elif op.kind == "assemble":
            nest = self._nest(step, lambda at, to: nests.assemble_nest(at, op, to[0]))
        elif self._lies_alike(step):
            nest = self._nest(
                step, lambda at, to: nests.flat_nest(at, step.outputs, to, is_in_place)
            )
        elif op.kind == "copy" and (source := viewed(op.inputs[0])[0]) in step.reads:
            nest = self._nest(
                step, lambda at, to: nests.copy_nest(at, op.inputs[0], at.stored(source), to[0])
            )
        else:
            nest = self._nest(
                step, lambda at, to: nests.map_nest(at, step.outputs, to, is_in_place)
            )
        arguments = ", ".join(str(self._pointer(value)) for value in nest.values)
        self._code.write(f"call void @{self._module.define(nest.code, 'void')}({arguments})")

    def _lies_alike(self, step: Step) -> bool:
        """Whether every array that a step reads or writes is a scalar or has one dense layout."""
        arrays = [value for value in step.reads if value.size > 1]
        if step.counts or any(not step.reads[x] or x.kind == "constant" for x in arrays):
            return False
        dense = self._plan.layouts.strides(step.outputs[0])
        return all(self._plan.strides(value) == dense for value in arrays + step.outputs)

    def _nest(self, step: Step, write: Callable[[Evaluator, list[Stored]], None]) -> _Nest:
        code = Function(self._plan.vector_bytes, is_nest=True)
        places: dict[Value, Stored] = {}

        def place(value: Value) -> Stored:
            if value not in places:
                places[value] = Stored(code.parameter(), self._plan.strides(value))
            return places[value]

        targets = [place(value) for value in step.outputs]
        write(Evaluator(code, lambda value: place(value) if value in step.reads else None), targets)
        code.write("ret void")
        return _Nest(code, list(places))

    def _best_reduction(self, step: Step) -> _Nest:
        op = step.op

        def tried(scheme: reductions.Scheme) -> tuple[float, _Nest]:
            nest = self._nest(step, lambda at, to: reductions.reduce_nest(at, op, to, scheme))
            return max(nest.code.cost, reductions.waiting_cost(op, scheme)), nest

        schemes = reductions.schemes(self._code, op, self._plan.strides(op.outputs[0]), step.size)
        return min(map(tried, schemes), key=lambda trial: trial[0])[1]

    def _variables(self, values: Sequence[Value]) -> dict[int, Variable]:
        """A variable for each small value. The large ones stay in their buffers."""
        return {
            place: self._code.variable(value.dtype, value.size)
            for place, value in enumerate(values)
            if value.size <= self._plan.small
        }

    def _assign(self, variables: Mapping[int, Variable], values: Sequence[Value]) -> None:
        for place, variable in variables.items():
            variable.set(self._whole(values[place]))

    def _receive(self, variables: Mapping[int, Variable], values: Sequence[Value]) -> None:
        for place, variable in variables.items():
            self._keep(values[place], variable.get())

    @contextlib.contextmanager
    def _part(self, label: str, following: str) -> Iterator[None]:
        with self._code.scope():
            self._code.label(label)
            yield
            self._code.jump(following)

    def _loop(self, op: Op) -> None:
        code, (test, body) = self._code, op.blocks
        top, going, done = code.fresh("test"), code.fresh("body"), code.fresh("done")
        variables = self._variables(op.inputs)
        self._assign(variables, op.inputs)
        code.jump(top)
        with self._part(top, top):
            self._receive(variables, test.parameters)
            self.block(test)
            code.branch(self._whole(test.results[0]), going, done)
            code.label(going)
            self.block(body)
            self._assign(variables, body.results)
        code.label(done)
        self._receive(variables, op.outputs)

    def _case(self, op: Op) -> None:
        code, variables = self._code, self._variables(op.outputs)
        labels, done = [code.fresh("branch") for _ in op.blocks], code.fresh("done")
        cases = " ".join(
            f"i32 {number}, label %{label}" for number, label in enumerate(labels[:-1])
        )
        code.write(f"switch {self._whole(op.inputs[0])}, label %{labels[-1]} [{cases}]")
        for label, branch in zip(labels, op.blocks, strict=True):
            with self._part(label, done):
                self.block(branch)
                self._assign(variables, branch.results)
        code.label(done)
        self._receive(variables, op.outputs)
