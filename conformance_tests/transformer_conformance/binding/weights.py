"""A definition's parameters under the spec's names, at any size."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from transformer_conformance.binding.arrangement import Arrangement
from transformer_conformance.binding.bench import Bench
from transformer_conformance.binding.call import Call
from transformer_conformance.binding.grouping import Group, Mismatch, group
from transformer_conformance.binding.projections import (
    arrange,
    attention_weights,
    turned,
)
from transformer_conformance.binding.recipe import PROBE, Built
from transformer_conformance.binding.slots import Slots, common_owner, name_slots
from transformer_conformance.records.dtypes import Array
from transformer_spec import Config


def probe_config(layers: int, heads: int) -> Config:
    """Like `PROBE`, its sizes are all unlike."""
    d_k = {1: 20, 2: 10, 3: 8, 4: 6}.get(heads, PROBE.d_k)
    return replace(PROBE, layers=layers, heads=heads, d_model=heads * d_k, d_k=d_k, d_v=d_k)


def groups_of(bench: Bench, call: Call) -> list[Group]:
    return group(bench.uses(call), bench.initial, bench.config)


class Weights:
    """Raises `Mismatch` if the parameters are not the spec's.

    Names depend on the numbers of layers and heads, so each pair of those is traced once.
    """

    def __init__(
        self,
        component: str,
        bench: Bench,
        call: Call,
        make_bench: Callable[[Config], Bench],
    ) -> None:
        self._component, self._call, self._make_bench = component, call, make_bench
        self.slots = name_slots(component, groups_of(bench, call))
        self._traced = {(bench.config.layers, bench.config.heads): self.slots}
        self._how: dict[str, Arrangement] = {}
        self.unsure = ""
        """A matrix whose role no probe or name could settle."""
        deep = self._slots(replace(bench.config, layers=2)) if component == "transformer" else {}
        self.flaw = _shared(deep or self.slots)
        subject = bench.built.recipe.subject
        pinned, known = subject.pin.weights, subject.arrangements
        for slot, found in self.slots.items():
            if found.kind == "A" and _kind(slot) not in self._how and not self.flaw:
                key = _own_names(found)
                how, sure = arrange(bench, call, found, pinned, known.get(key))
                self._how[_kind(slot)] = how
                known |= {key: how} if sure else {}
                self.unsure = self.unsure or ("" if sure else found.matrices[0].name)
            elif found.kind == "F" and found.matrices[0].axis is None:
                square = bench.library.name == "torch" and found.names[0].endswith("weight")
                self.unsure = self.unsure or ("" if square else found.names[0])

    def named(self, built: Built, ids: Array | None = None) -> dict[str, Array]:
        """`ids` gives the code's id for each of the spec's."""
        config, library = built.sizes.config, built.library
        values = {name: library.numpy(p) for name, p in library.parameters(built.module).items()}
        slots, found = self._slots(config), dict[str, Array]()
        for slot, part in slots.items():
            own = self._leaves(slot, part, values, config.heads, library.name == "torch")
            if part.kind == "T" and ids is not None:
                own = {name: x[ids] for name, x in own.items()}
            if slot == "output" and part.names[0] == slots["embedding"].names[0]:
                del own["table"]
            found |= {f"{slot}.{name}".lstrip("."): x for name, x in own.items()}
        return found

    def used(self, config: Config) -> set[str]:
        return {name for part in self._slots(config).values() for name in part.names}

    def adopting(self, module: Any, heads: int) -> tuple["Weights", Config]:
        """For a live instance, which has its own sizes and may have other biases."""
        own = dict(module.named_parameters())
        one, two = (self._matrices(probe_config(layers, heads)) for layers in (1, 2))
        kinds = {_kind(name) for name in two - one}
        layers = sum(_kind(name) in kinds for name in own) // len(two - one) if kinds else 1

        def bias(owner: str | None, usual: str | None) -> str | None:
            sibling = re.sub(r"weight$", "bias", owner or "")
            return next((name for name in (usual, sibling) if name in own and name != owner), None)

        config, adopted = probe_config(max(layers, 1), heads), copy.copy(self)
        slots = {
            slot: replace(
                part,
                matrices=tuple(replace(m, bias=bias(m.name, m.bias)) for m in part.matrices),
                bias=bias(part.gain, part.bias),
            )
            for slot, part in self._slots(config).items()
        }
        adopted._traced = {(config.layers, heads): slots}
        if odd := sorted(
            adopted.used(config)
            ^ {n for n, p in own.items() if p.requires_grad or n in adopted.used(config)}
        ):
            raise Mismatch(f"it and a new instance of its class differ in {odd[0]}")
        return adopted, replace(config, vocab_size=len(own[slots["embedding"].names[0]]))

    def _matrices(self, config: Config) -> set[str]:
        return {matrix.name for part in self._slots(config).values() for matrix in part.matrices}

    def places(self, config: Config) -> dict[str, str]:
        """The path of each norm's module, and of each stack's first layer."""
        slots = self._slots(config)
        found = {n: ".".join(common_owner(g.names)) for n, g in slots.items() if g.kind == "N"}
        for layer in ("encoder.0", "decoder.0"):
            names = [name for n, g in slots.items() if n.startswith(layer) for name in g.names]
            found[layer] = ".".join(common_owner(names))
        return found

    def __str__(self) -> str:
        part = next((part for part in self.slots.values() if part.kind == "A"), None)
        if self._component != "multi_head_attention" or not part or self.flaw:
            return ""
        how, names = self._how[""], [re.sub(r"\.weight$", "", m.name) for m in part.matrices]
        inputs = names[: len(names) - part.has_output]
        if len(inputs) == 3 and how.order == Arrangement.order:
            roles = ", ".join(
                f"{role}={name}" for role, name in zip(how.roles, inputs, strict=True)
            )
        else:
            roles = (
                f"{', '.join(inputs[:3])} by ({how.order.replace(' ', ', ')}), roles {how.roles}"
            )
        return roles + f", o={names[-1]}" * part.has_output

    def _slots(self, config: Config) -> Slots:
        key = config.layers if self._component == "transformer" else 1, config.heads
        if key not in self._traced:
            bench = self._make_bench(probe_config(*key))
            if bench.run(self._call) is None:
                raise bench.error or Mismatch("it does not run")
            self._traced[key] = name_slots(self._component, groups_of(bench, self._call))
        return self._traced[key]

    def _leaves(
        self, slot: str, part: Group, values: Mapping[str, Array], heads: int, torch: bool
    ) -> dict[str, Array]:
        if part.kind == "A":
            how = self._how[_kind(slot)]
            return attention_weights(part, values, how, heads)
        names: dict[str, str | None] = {"gain": part.gain, "bias": part.bias}
        found = {}
        for index, matrix in enumerate(part.matrices):
            transposed = torch and matrix.name.endswith("weight")
            if part.kind == "F":
                found[f"w_{index + 1}"] = turned(matrix, values, transposed, reads=not index)
                names[f"b_{index + 1}"] = matrix.bias
            else:
                found["table"] = turned(matrix, values, False, reads=False)
                names["bias"] = matrix.bias if slot == "output" else None
        return found | {leaf: np.ravel(values[name]) for leaf, name in names.items() if name}


def _kind(slot: str) -> str:
    """Every layer of a stack is the same code."""
    return re.sub(r"\d+", "", slot)


def _own_names(part: Group) -> tuple[str, ...]:
    depth = len(common_owner(part.names))
    return tuple(name.split(".", depth)[-1] for name in part.names)


def _shared(slots: Slots) -> str:
    """Only the tables may serve in two places."""
    places: dict[str, str] = {}
    for slot, part in slots.items():
        for name in part.names if part.kind in "AFN" else ():
            if name in places:
                both = "two projections" if places[name] == slot else f"{places[name]} and {slot}"
                return f"{name} is shared by {both}"
            places[name] = slot
    return ""
