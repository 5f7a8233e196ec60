"""A bidirectional encoder that is built on PyTorch's LSTM or GRU."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from transformer_conformance.binding import hints
from transformer_conformance.binding.attempts import Binding, Failures, NoComponent
from transformer_conformance.binding.call import returned_arrays
from transformer_conformance.binding.mask_forms import MaskForm
from transformer_conformance.binding.recipe import Built, Recipe, Subject, Value, describe, recipes
from transformer_conformance.binding.recurrent import fitting
from transformer_conformance.binding.recurrent.fitting import BATCH, LENGTH, REAL, SIZE, WIDTH
from transformer_conformance.discovery.kinds import says
from transformer_conformance.harness.interface import with_signature
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import DTYPES, Array
from transformer_conformance.records.exceptions import Raised, Unverifiable
from transformer_spec import PAD, Block, Config

_LIBRARY_NAME = r"(.*)(weight|bias)_(ih|hh)_l(\d+)(_reverse)?"
_LENGTHS = r".*\b(lens?|lengths?)\b.*"
_BACKWARD = r"\b(back\w*|bwd?|rev\w*|right)\b"
_MASKS = [
    MaskForm(encoding, shape)
    for shape in ("batch, keys", "batch, 1, keys", "keys, batch")
    for encoding in ("true attends", "true hides")
]


@dataclass(frozen=True)
class _Call:
    roles: Mapping[str, Value]
    sequence_first: bool
    mask: MaskForm
    output: int
    output_swapped: bool

    def run(self, built: Built, x: Any, key_mask: Any = None) -> Any:
        """The longest sentence goes first, as packing may demand."""
        library, torch = built.library, built.library.namespace
        real = np.ones(x.shape[:2], bool) if key_mask is None else library.numpy(key_mask) > 0
        order = np.argsort(-real.sum(1), kind="stable")
        real, dtype = real[order], DTYPES[library.dtype_name(x)]
        given = self._as_ids(built, x[order], real)
        arrays = {
            "query": library.rearranged(given, 0, 1) if self.sequence_first else given,
            "lengths": torch.as_tensor(real.sum(1)),
            "mask": library.array(self.mask.encode(real[:, None], 1), dtype),
        }
        result = built.call(self.roles, {n: arrays.get(str(r)) for n, r in self.roles.items()})
        found = list(returned_arrays(library, result))[self.output]
        found = found.swapaxes(0, 1) if self.output_swapped else found
        found = torch.nn.functional.pad(found, (0, 0, 0, x.shape[1] - found.shape[1]))
        return found[np.argsort(order)]

    def _as_ids(self, built: Built, x: Any, real: Array) -> Any:
        """An embedding inside it is replaced, by a table that holds the rows of `x`."""
        lookups = [part for part in built.module.modules() if hasattr(part, "num_embeddings")]
        if not lookups:
            return x
        rows = x.reshape(-1, x.shape[-1])
        lookups[0].forward = built.library.namespace.concatenate([rows[:1], rows]).__getitem__
        ids = 1 + np.arange(real.size).reshape(real.shape)
        told = {"lengths", "mask"} & {*self.roles.values()}
        return fitting.native(built, ids if told else np.where(real, ids, PAD))

    def __str__(self) -> str:
        masks = [f"mask: {self.mask}"] * ("mask" in self.roles.values())
        layout = "sequence first" if self.sequence_first else "batch first"
        return "; ".join([f"({describe(self.roles).replace('=query', '')})", layout, *masks])


def build_with_embedding(recipe: Recipe, config: Config) -> Built:
    """For a constructor that takes its embedding ready-made."""
    lookup = recipe.subject.library.namespace.nn.Embedding(config.vocab_size, config.d_model)
    return recipe.build(config, embedding=lookup)


def bind_encoder(subject: Subject) -> Binding:
    failures = Failures(subject)
    for recipe in itertools.islice(recipes(subject), 4):
        try:
            built = build_with_embedding(recipe, SIZE)
        except Raised as error:
            failures.note(recipe, error, recipe.guessed)
            continue
        fitting.randomise(built)
        if options := list(_options(failures, built)):
            return _binding(built, min(options, key=lambda option: option[0])[1])
    raise failures.verdict()


def _names(built: Built) -> dict[str, str]:
    """The spec's name for each parameter of its recurrent layers."""
    names = built.library.parameters(built.module)
    matches = [m for name in names if (m := re.fullmatch(_LIBRARY_NAME, name))]
    owners = sorted(dict.fromkeys(m[1] for m in matches), key=lambda o: bool(says(_BACKWARD, [o])))
    reverse = any(m[5] for m in matches)
    if len(owners) == 1 and not reverse:
        raise NoComponent("a recurrent encoder of one direction")
    if len(owners) != 2 - reverse:
        raise Unverifiable("it is not one LSTM or GRU for each direction; write an adapter")
    return {
        m[0]: f"{m[4]}.{'backward' if m[5] or m[1] != owners[0] else 'onward'}."
        f"{m[2][0]}_{'x' if m[3] == 'ih' else 'h'}"
        for m in matches
    }


def _weights(built: Built) -> dict[str, Array]:
    own = fitting.own_weights(built)
    return {ours: own[theirs].T for theirs, ours in _names(built).items()}


def _options(failures: Failures, built: Built) -> Iterator[tuple[fitting.Misfit, _Call]]:
    first, *others = built.parameters()
    roles: dict[str, Value] = {first.name: "query"}
    for p in others:
        if hints.matches(f"{_LENGTHS}|.*mask.*", p.name):
            roles[p.name] = "lengths" if hints.matches(_LENGTHS, p.name) else "mask"
        elif p.default is p.empty:
            roles[p.name] = "None"
    weights, x = _weights(built), np.random.default_rng(0).standard_normal((BATCH, LENGTH, WIDTH))
    real = REAL if _knows_padding(built, roles) else REAL | True
    case = Case(
        {"x": x},
        {"x": ("batch", "length", "d_model")},
        ("batch", "length", "output"),
        {"key_mask": real},
        Config(layers=sum(name.endswith("onward.w_h") for name in weights)),
        weights,
        real_queries=lambda case: real,
    )
    is_gru = weights["0.onward.w_h"].shape[1] == 3 * len(weights["0.onward.w_h"])
    masks = _MASKS if "mask" in roles.values() else _MASKS[:1]
    for first_axis, *rest in itertools.product((False, True), masks, (0, 1), (False, True)):
        call = _Call(roles, first_axis, *rest)  # type: ignore[arg-type]
        run = partial(call.run, built, *(fitting.native(built, a) for a in (x, real)))
        if (got := fitting.tried(failures, built, run)) is not None and got.shape[:2] == real.shape:
            settled = {"cell": "gru" if is_gru else "lstm", "cell_bias": "both"}
            settled["directions"] = "summed" if got.shape == x.shape else "joined"
            yield fitting.misfit("bidirectional_encoder", case, got, **settled), call


def _knows_padding(built: Built, roles: Mapping[str, Value]) -> bool:
    packs = says(r"^pack ", built.recipe.subject.definition.all_mentions)
    return bool(packs or {"lengths", "mask"} & {*roles.values()})


def _binding(probed: Built, call: _Call) -> Binding:
    keywords = ["key_mask"] * _knows_padding(probed, call.roles)

    def build(config: Config) -> Block[Any]:
        built = build_with_embedding(probed.recipe, config)
        run = with_signature(partial(call.run, built), ["x"], keywords)
        return fitting.block(built, run, _names(built), partial(_weights, built))

    return fitting.binding(probed.recipe, "bidirectional_encoder", build, str(call))
