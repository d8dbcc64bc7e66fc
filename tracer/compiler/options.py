"""What a user asks of the optimiser."""

import difflib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import get_args

from sharding import SpmdConfig
from tracer.compiler import local, partitioning
from tracer.compiler.native.regions import native_kernel
from tracer.rewrites.policy import Policy
from tracer.rewrites.rule import Rule
from tracer.rewrites.target import Numerics
from tracer.rules import RULES

BUILT_IN = (*RULES, native_kernel, *local.SHARDED)


@dataclass(frozen=True, kw_only=True)
class Options(Policy):
    numerics: Numerics = "relaxed"
    extra: tuple[Rule, ...] = ()
    spmd: SpmdConfig | None = None
    autotune: bool = False
    is_tuned: bool = False  # whether the policy holds what the autotuner found

    @property
    def rules(self) -> tuple[Rule, ...]:
        return (*self.extra, *BUILT_IN)

    def restricted_by(self, other: "Options") -> "Options":
        """These options, less whatever `other` forbids."""
        numerics = "strict" if other.numerics == "strict" else self.numerics
        return replace(self, numerics=numerics, disabled=self.disabled | other.disabled)

    @staticmethod
    def parse(
        numerics: Numerics,
        extra: Rule | Iterable[Rule],
        disabled: str | Iterable[str],
        spmd: SpmdConfig | None,
        autotune: bool,
    ) -> "Options":
        """Options from the arguments of `compile`, or an error that says what is wrong."""
        if numerics not in get_args(Numerics):
            raise ValueError(f'numerics must be "relaxed" or "strict", not {numerics!r}.')
        if not isinstance(spmd, SpmdConfig | None):
            raise TypeError(f"spmd takes a tracer.SpmdConfig, not {spmd!r}.")
        if not isinstance(autotune, bool):
            raise TypeError(f"autotune is True or False, not {autotune!r}.")
        rules = tuple(extra) if isinstance(extra, Iterable) else (extra,)
        for rule in rules:
            if not isinstance(rule, Rule):
                raise TypeError(
                    f"extra_rewrites takes rules made by @tracer.rewrite(pattern), not {rule!r}."
                )
        known = Counter(rule.name for rule in BUILT_IN + rules)
        known.update([partitioning.NAME, local.NAME])
        for name, count in known.items():
            if count > 1:
                raise ValueError(f"{count} rewrites are named {name!r}. Give each its own name.")
        names = frozenset([disabled] if isinstance(disabled, str) else disabled)
        for name in sorted(names - set(known), key=str):
            near = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"There are: {', '.join(known)}."
            raise ValueError(f"disable_rewrites: no rewrite is named {name!r}. {hint}")
        return Options(numerics=numerics, extra=rules, disabled=names, spmd=spmd, autotune=autotune)
