"""Reads a StableHLO module into one program, with every call inlined."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence

from jax.extend.mlir import ir

from lowering.native.builder import Builder
from lowering.native.parsing import Instruction, Parser, Region
from lowering.native.program import Block, UnsupportedError, Value, uniform
from lowering.native.pruning import prune
from lowering.native.stacks import leave_stacks_unfilled
from lowering.native.translation import translate

Names = dict[Hashable, Value]

_MOST_UNROLLED_TRIPS = 8
_MOST_UNROLLED_INSTRUCTIONS = 600
_CALLEE = {"call": "callee", "composite": "decomposition"}


def read(module: ir.Module, cancels_exponentials: bool = False) -> Block:
    """The program of `module`'s main function.

    Raises:
        UnsupportedError: If it holds an operation or a type that kernels do not cover.
    """
    parser = Parser(module)
    main = parser.function("main")
    builder = Builder(main.types, cancels_exponentials)
    builder.block.results = _Reader(parser, builder).run(main, builder.block.parameters, {})
    prune(builder.block)
    leave_stacks_unfilled(builder.block)
    return builder.block


class _Reader:
    def __init__(self, parser: Parser, builder: Builder) -> None:
        self._parser = parser
        self._builder = builder
        self._branch_depth = 0
        self._lengths: dict[int, float] = {}

    def run(self, region: Region, arguments: Sequence[Value], names: Names) -> list[Value]:
        names.update(zip(region.parameters, arguments, strict=True))
        for op in region.instructions:
            results = self._results(op, [names[operand] for operand in op.operands], names)
            for name, result, kind in zip(op.results, results, op.types, strict=True):
                assert (result.shape, result.dtype) == kind, f"{op.name} gave {result}, not {kind}"
                names[name] = result if result.size else self._builder.full(kind[0], 0, kind[1])
        return [names[result] for result in region.results]

    def _results(self, op: Instruction, inputs: list[Value], names: Names) -> Sequence[Value]:
        if op.name in _CALLEE:
            return self.run(self._parser.function(op[_CALLEE[op.name]].value), inputs, {})
        if op.name == "while":
            return self._loop(op, inputs, names)
        if op.name == "case":
            return self._case(op, inputs[0], names)
        if op.name == "custom_call" and "callback" in op["call_target_name"].value:
            if not self._branch_depth:
                raise UnsupportedError("a callback outside any branch")
            self._builder.bail()
            return self._zeros(op)
        if op.name != "custom_call" and all(0 in shape for shape, _ in op.types):
            return self._zeros(op)
        blocks = [self._combiner(region, names) for region in op.regions]
        return translate(self._builder, op, inputs, blocks)

    def _zeros(self, op: Instruction) -> list[Value]:
        return [self._builder.full(shape, 0, dtype) for shape, dtype in op.types]

    def _combiner(self, region: Region, names: Names) -> Block:
        """A region that works on scalars. From outside it can use constants alone."""
        builder, outside = Builder(region.types), {}
        used = [name for op in region.instructions for name in op.operands] + region.results
        own = {*region.parameters, *(name for op in region.instructions for name in op.results)}
        for name in [name for name in used if name not in own]:
            if uniform(names[name]) is None:
                raise UnsupportedError("a reduction that reads other arrays")
            outside[name] = builder.full(names[name].shape, uniform(names[name]), names[name].dtype)
        block = builder.block
        block.results = _Reader(self._parser, builder).run(region, block.parameters, outside)
        prune(block)
        for op in block.ops:
            if not (op.is_elementwise or op.kind == "constant") or op.outputs[0].rank:
                raise UnsupportedError("a reduction that does more than arithmetic")
        return block

    def _case(self, op: Instruction, index: Value, names: Names) -> list[Value]:
        self._branch_depth += 1
        branches = [functools.partial(self.run, region, [], names) for region in op.regions]
        chosen = uniform(index)
        if chosen is None:
            results = self._builder.case(index, branches)
        else:
            results = branches[chosen if 0 <= chosen < len(branches) else -1]()
        self._branch_depth -= 1
        return results

    def _loop(self, op: Instruction, start: list[Value], names: Names) -> list[Value]:
        test, body = op.regions
        unrolled = self._unrolled(test, body, start, names)
        if unrolled is not None:
            return unrolled
        changing = [
            place
            for place, value in enumerate(start)
            if value.size and body.results[place] != body.parameters[place]
        ]

        def whole(carried: Sequence[Value]) -> list[Value]:
            changed = dict(zip(changing, carried, strict=True))
            return [changed.get(place, value) for place, value in enumerate(start)]

        def step(carried: Sequence[Value]) -> list[Value]:
            results = self.run(body, whole(carried), names)
            return [results[place] for place in changing]

        results = self._builder.loop(
            [start[place] for place in changing],
            lambda carried: self.run(test, whole(carried), names)[0],
            step,
        )
        return whole(results)

    def _unrolled(
        self, test: Region, body: Region, state: list[Value], names: Names
    ) -> list[Value] | None:
        """The results of a short loop of a few known trips, such as the rounds of a random key.

        It tries, and what a failed try has built is pruned later.
        """
        trips = min(_MOST_UNROLLED_TRIPS, _MOST_UNROLLED_INSTRUCTIONS // (self._length(body) + 1))
        if math.isinf(self._length(test)) or not trips:
            return None
        for _ in range(int(trips) + 1):
            goes_on = uniform(self.run(test, state, names)[0])
            if goes_on is None:
                return None
            if not goes_on:
                return state
            state = self.run(body, state, names)
        return None

    def _length(self, region: Region) -> float:
        """The number of instructions, or infinity if one of them must not be built on trial."""
        if id(region) not in self._lengths:
            length = 0.0
            for op in region.instructions:
                if op.name in _CALLEE:
                    length += self._length(self._parser.function(op[_CALLEE[op.name]].value))
                else:
                    length += math.inf if op.name in ("while", "case", "custom_call") else 1
            self._lengths[id(region)] = length
        return self._lengths[id(region)]
