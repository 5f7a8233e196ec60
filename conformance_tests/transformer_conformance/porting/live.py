"""The weights and activations of a live PyTorch model, found by binding its class."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from transformer_conformance.binding import hints
from transformer_conformance.binding.call import returned_arrays
from transformer_conformance.binding.grouping import Mismatch
from transformer_conformance.harness.target_code import quiet, target_code
from transformer_conformance.libraries import load_library
from transformer_conformance.porting.divergence import IDS, Divergence, compare
from transformer_conformance.porting.original.result import Comparison
from transformer_conformance.porting.stages import stages
from transformer_conformance.records.dtypes import DTYPES, FLOAT32, Array
from transformer_conformance.records.exceptions import Violation
from transformer_conformance.records.settings import Settings
from transformer_conformance.running.runner import Run
from transformer_spec import END, Block, InputError
from transformer_spec.variants import Choices, parse_choices

_WAY_ON = "compare it with the model that it was ported from: tspec diff PORT ORIGINAL"


def diff(
    model: Any,
    *sentences: Sequence[int],
    original: Any = None,
    example: object = None,
    heads: int | None = None,
    expect: Mapping[str, object] = {},
) -> Divergence | Comparison:
    """The first stage at which `model` departs from `original`, or else from the reference.

    Beside an original it is called with `example`, and otherwise with `sentences`: its source and
    decoder input, or its only input. Without either it gets made-up ids. It is left as it is.
    """
    if original is None:
        if example is not None:
            raise InputError("an example goes with original=; without one, give lists of ids")
        return diff_live(model, sentences, heads, expect)
    if sentences or heads or expect:
        raise InputError("beside original=, give only example=; heads and variants are measured")
    from transformer_conformance.porting.original.comparing import compare_with_original

    return compare_with_original(model, original, example)


def diff_live(
    model: Any, sentences: Sequence[Sequence[int]], heads: int | None, expect: Mapping[str, object]
) -> Divergence:
    if not hasattr(model, "named_modules") or isinstance(model, type):
        raise InputError(f"a live model is an instance of nn.Module, not {type(model).__name__}")
    counted = {} if heads else {"heads": _heads(model)}
    library, heads = load_library("torch", None), heads or counted["heads"]
    block, norms, choices = (_as_named if "embedding.table" in model.state_dict() else _bound)(
        model, heads
    )
    assert block.weights
    weights = {name: library.numpy(x) for name, x in block.weights().items()}
    declared, observed = parse_choices(expect), {**counted, **choices}
    stacks = dict.fromkeys(stage.stack for stage in stages(weights))
    inputs = [IDS[stack] for stack in stacks]
    rng, size = np.random.default_rng(0), len(weights["embedding.table"])
    sentences = sentences or tuple(
        rng.integers(END + 1, size, n).tolist() for n in (9, 7)[: len(inputs)]
    )
    if len(sentences) != len(inputs):
        raise InputError(f"this model takes {' and '.join(inputs)}, each as one list of ids")
    seen: dict[str, Array] = {
        name: np.array([ids]) for name, ids in zip(inputs, sentences, strict=True)
    }
    first = next(model.parameters())
    natives = [library.array(x, FLOAT32).to(first.device) for x in seen.values()]

    def record(name: str, value: Any) -> None:
        x = library.numpy(next(returned_arrays(library, value)))
        seen[name] = x.reshape(1, -1, x.shape[-1])  # With one sentence, every layout gives this.

    modes = {part: part.training for part in model.modules()}
    with ExitStack() as hooks:
        for name, (path, before) in _taps(weights, norms, {**observed, **declared}).items():
            part = model.get_submodule(path)
            hook = partial(lambda name, _, *arrays: record(name, arrays[-1]), name)
            hooks.enter_context(
                (part.register_forward_pre_hook if before else part.register_forward_hook)(hook)
            )
        try:
            with quiet(), target_code(), library.mode(model, training=False, gradients=False):
                output = block.call(*natives)
        except Violation as error:
            raise InputError(f"{type(model).__name__} {error.message}") from error
        finally:
            for part, training in modes.items():
                part.training = training
    record(list(stages(weights))[-1].name, output)
    return compare(weights, seen, heads, DTYPES[library.dtype_name(first)], declared, observed)


_Opened = tuple[Block[Any], Mapping[str, str], Choices]


def _as_named(model: Any, heads: int) -> _Opened:
    """Its parameters have the spec's names, so its modules have them too."""
    return (
        Block(model, model, model.state_dict),
        {name: name for name, _ in model.named_modules()},
        {},
    )


def _bound(model: Any, heads: int) -> _Opened:
    """Its variants are those of a new instance of its class."""
    name, settings = type(model).__name__, Settings(components=["transformer"], dtypes=["float32"])
    run = Run(model, settings, matches_models=True)
    found = next((e for e in run.examinations if e.entry.name == name), None)
    if not found or not found.entry.adopt:
        why = found and (found.entry.unmatched or found.entry.flaw or found.entry.make)
        raise InputError(f"cannot bind {name}: {why or run.why_empty}; {_WAY_ON}")
    choices = found.diagnosis().choices
    try:
        block, norms = found.entry.adopt(model, heads)
    except (Mismatch, Violation) as error:
        raise InputError(f"cannot bind {name}: {error}; {_WAY_ON}") from error
    return block, norms, choices


def _heads(model: Any) -> int:
    holders = [*model.modules(), getattr(model, "config", None)]
    attributes = itertools.chain.from_iterable(getattr(h, "__dict__", {}).items() for h in holders)
    counts = {
        n for name, n in attributes if type(n) is int and hints.size_roles(name, "") == ("heads",)
    }
    if len(counts) != 1:
        raise InputError("cannot tell the number of heads; give it")
    return counts.pop()


def _taps(
    weights: Mapping[str, Array], norms: Mapping[str, str], choices: Mapping[str, Any]
) -> dict[str, tuple[str, bool]]:
    """For each stage, the module whose output it is, or whose input, if true.

    A norm ends a post-norm sub-layer, and begins a pre-norm one.
    """
    taps, placement = {}, choices.get("norm_placement", "post")
    every = list(stages(weights))
    for before, stage in zip([None, *every], every, strict=False):
        own = stage.name if stage.name.endswith("_norm") else f"{stage.name}_norm"
        part = "feed_forward" if stage.name.endswith("feed_forward") else "attention"
        is_pre = own == stage.name or placement in ("pre", f"pre_{part}")
        if own in norms and is_pre and before:
            taps[before.name] = norms[own], True
        if own in norms and (own == stage.name or not is_pre):
            taps[stage.name] = norms[own], False
        if before and before.name.endswith(".input") and before.name not in taps and own in norms:
            taps[before.name] = norms[f"{stage.stack}.0"], True
    return taps
