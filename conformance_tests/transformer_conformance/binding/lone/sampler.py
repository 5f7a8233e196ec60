"""Samplers and filters of logits, turned into the distribution that they draw from."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from inspect import Parameter
from typing import Any

import numpy as np

from transformer_conformance.binding import hints
from transformer_conformance.binding.attempts import Binding, Failures
from transformer_conformance.binding.call import returned_arrays
from transformer_conformance.binding.entries import entry_for
from transformer_conformance.binding.hints import Fixed
from transformer_conformance.binding.lone.ways import (
    Named,
    Way,
    is_required,
    suggested,
    usual,
    ways,
)
from transformer_conformance.binding.recipe import Subject, Value
from transformer_conformance.discovery.kinds import says
from transformer_conformance.harness.interface import with_signature
from transformer_conformance.harness.target_code import target_code
from transformer_conformance.records.dtypes import DTYPES, FLOAT32, Array
from transformer_conformance.records.exceptions import Raised
from transformer_reference.attention import softmax

_NAMES: Named = [
    (r"temp\w*", ["temperature"]),
    (r"top ?k( \w+)?", ["top_k"]),
    (r"top ?p( \w+)?|nucleus( p)?", ["top_p"]),
    (r"min ?p( \w+)?", ["min_p"]),
    (r"rep\w* penalty", ["repetition_penalty"]),
    (r"(\w+ )*(logits?|scores?|probs?|probabilities)", ["logits"]),
    (r"(\w+ )*(ids|history|generated|prev\w*|past|seen)( tokens)?|tokens", ["history", None]),
]
_SELECTS = r"max|^exp|sort|top ?k|kth|partition|where|mask|scatter|multinomial|choice|categorical"
"""Operations without which no token is drawn or removed. Other code is not probed."""
_MOST_GUESSES = 3
_TRIED: Mapping[str, Any] = {
    "temperature": 0.5,
    "top_k": 3,
    "top_p": 0.5,
    "min_p": 0.3,
    "repetition_penalty": 2.0,
}
"""A value at which each setting has an effect."""
_WORDS, _DRAWS_ONE_BY_ONE, _PROBE_DRAWS = 12, 1500, 400
_OFF: Mapping[str, Sequence[Any]] = {
    "temperature": [1.0],
    "top_k": [_WORDS, None, 0],
    "top_p": [2.0, 1 - 1e-6],  # Rounding decides whether the probabilities add up to 1.
    "min_p": [0.0],
    "repetition_penalty": [1.0],
}
_RANKS = np.random.default_rng(0).permuted(np.tile(np.arange(_WORDS), (2, 1)), axis=1)
_STEEP, _FLAT = 3 - 0.5 * _RANKS, 1 - 0.01 * _RANKS
_HISTORY = np.argsort(_RANKS)[:, :2]
_SHAPES: Mapping[str, tuple[int, ...]] = {
    "a batch": (-1,),
    "one vector": (),
    "a batch of one": (1,),
    "the last position of a batch": (-1, 1),
    "the last position of one sequence": (1, 1),
}
"""The axes that come before the vocabulary's."""


@dataclass(frozen=True)
class _Sampler:
    way: Way
    shape: str
    takes_probabilities: bool
    lists_history: bool
    off: Mapping[str, Any]
    """The value that switches each of its settings off."""
    gives: str = "logits"
    """Or probabilities, or tokens."""

    @property
    def is_batched(self) -> bool:
        return -1 in _SHAPES[self.shape]

    def results(self, logits: Any, history: Any, draws: int, **settings: Any) -> list[Any]:
        """What each call returns, when every row is given `draws` times."""
        library, lead = self.way.recipe.subject.library, _SHAPES[self.shape]
        x, dtype = library.numpy(logits), DTYPES[library.dtype_name(logits)]
        x = softmax(x) if self.takes_probabilities else x
        x, ids = (np.repeat(y, draws, axis=0) for y in (x, library.numpy(history).astype(int)))
        settings = {**self.off, **{n: v for n, v in settings.items() if v is not None}}
        if settings.get("top_k") == _WORDS:
            settings["top_k"] = x.shape[1]
        # The first axis counts the calls.
        calls = (1, len(x), *lead[1:]) if self.is_batched else (len(x), *lead)
        ids = ids.reshape(*calls[:2], -1)
        arrays = {
            "logits": library.array(x.reshape(*calls, -1), dtype),
            "history": ids.tolist() if self.lists_history else library.array(ids, dtype),
        }
        given = {n: arrays[str(r)] for n, r in self.way.roles.items() if r in tuple(arrays)}
        built = self.way.build(**settings)

        def every_call(**values: Any) -> list[Any]:
            each = (values | {n: given[n][call] for n in given} for call in range(calls[0]))
            return [built.function(**arguments) for arguments in each]

        results = replace(built, function=every_call).call(self.way.roles, given)
        return [next(returned_arrays(library, result), result) for result in results]

    def __call__(self, logits: Any, history: Any = None, draws: int = 0, **settings: Any) -> Array:
        """As the spec's `Sampler`."""
        library = self.way.recipe.subject.library
        history = np.zeros((len(logits), 1)) if history is None else history
        found = self.results(logits, history, draws or 1, **settings)
        rows = np.concatenate([library.numpy(result).ravel() for result in found])
        rows = rows.reshape(len(logits), draws or logits.shape[1])
        if self.gives == "probabilities":
            rows = rows / rows.sum(-1, keepdims=True)
        return softmax(rows) if self.gives == "logits" else rows

    def distribution(self, logits: Array, **settings: Any) -> Array:
        native = self.way.recipe.subject.library.array(logits, FLOAT32)
        draws = _PROBE_DRAWS * (self.gives == "tokens")
        with target_code():
            rows = self(native, _HISTORY, draws, **settings)
        return np.mean(rows[..., None] == np.arange(_WORDS), axis=1) if draws else rows

    def is_near(self, one: Array, other: Array) -> bool:
        return bool(np.abs(one - other).max() < (0.12 if self.gives == "tokens" else 1e-3))

    def __str__(self) -> str:
        form = "probabilities" if self.takes_probabilities else "logits"
        return f"{self.way}; takes {form}, as {self.shape}; gives {self.gives}"


def sampler_bindings(failures: Failures) -> Iterator[Binding]:
    subject = failures.subject
    if subject.library.name == "jax" or not says(_SELECTS, subject.definition.all_mentions):
        return
    for way in ways(failures, partial(_options, subject), _TRIED):
        if not _is_complete(way):
            continue
        try:
            if subject.definition.is_module and _has_parameters(way):
                return
            sampler = _best_form(failures, way)
            if sampler and _samples(sampler):
                yield _binding(sampler)
        except Raised as error:
            failures.note(way, error)


def _is_complete(way: Way) -> bool:
    """A penalty needs the history. Without one, only a name shows that an argument is that."""
    guessed = [n for n, r in way.roles.items() if isinstance(r, str) and not suggested(n, _NAMES)]
    if "logits" not in way.roles.values() or len(guessed) > _MOST_GUESSES:
        return False
    if way.takes("repetition_penalty"):
        return way.takes("history")
    return all(suggested(name, _NAMES) for name, role in way.roles.items() if role == "history")


def _has_parameters(way: Way) -> bool:
    built = way.build(**_TRIED)
    return bool(built.library.parameters(built.module))


def _options(subject: Subject, parameter: Parameter) -> Sequence[Value | None]:
    if roles := suggested(parameter.name, _NAMES):
        return [role for role in roles if role or not is_required(parameter)]
    if hints.matches(r"rng|generator", parameter.name) and is_required(parameter):
        return [Fixed(np.random if subject.library.name == "numpy" else None)]
    default = parameter.default
    if is_required(parameter):
        return ["logits", *_TRIED, "history", *usual(subject, parameter)]
    if type(default) is float and 0 < default < 10:
        return ["top_p", "min_p", "temperature", "repetition_penalty", None]
    # A default of 1 is more likely the fewest tokens to keep, or the number of samples.
    is_count = type(default) is int and default > 1
    return ["top_k", None] if is_count or parameter.name == "k" else [None]


def _best_form(failures: Failures, way: Way) -> _Sampler | None:
    """A batch, unless its rows come out otherwise than they do alone."""
    name = next(name for name, role in way.roles.items() if role == "logits")
    inputs = [True] if "prob" in name else [False] if "logit" in name else [False, True]
    offs = list(_ways_to_switch_off(way))

    running: list[_Sampler] = []

    def plain_as(shape: str) -> _Sampler | None:
        lists = [shape == "one vector", shape != "one vector"][: 1 + way.takes("history")]
        for form in itertools.product(inputs, lists, offs):
            if sampler := _reading(failures, _Sampler(way, shape, *form)):
                running.append(sampler)
                if _is_plain_when_off(sampler):
                    return sampler
        return None

    plain = filter(None, map(plain_as, _SHAPES))
    if not (first := next(plain, None)):  # It has a fault, or is no sampler.
        return next(iter(running), None)
    if not first.is_batched or not (single := next((s for s in plain if not s.is_batched), None)):
        return first
    active = {name: value for name, value in _TRIED.items() if way.takes(name)} | {"top_p": 0.9}
    together, alone = (sampler.distribution(_STEEP, **active) for sampler in (first, single))
    return first if first.is_near(together, alone) else single


def _reading(failures: Failures, form: _Sampler) -> _Sampler | None:
    """The form, with what its result is, if a call goes through."""
    library = failures.subject.library
    try:
        with target_code():
            results = form.results(library.array(_STEEP, FLOAT32), _HISTORY, 1)
            values = np.concatenate([library.numpy(result).ravel() for result in results])
    except Raised as error:
        failures.note(form.way, error)
        return None
    if type(results[0]) is int or "int" in library.dtype_name(results[0]):
        return replace(form, gives="tokens") if values.size == len(_STEEP) else None
    gives = "probabilities" if np.all((values >= 0) & (values <= 1)) else "logits"
    return replace(form, gives=gives) if values.size == _STEEP.size else None


def _ways_to_switch_off(way: Way) -> Iterator[dict[str, Any]]:
    """First by its own default, where that is a usual way to say "off"."""
    options = {name: values for name, values in _OFF.items() if way.takes(name)}
    for parameter in way.build(**_TRIED).parameters():
        role = way.roles.get(parameter.name)
        if role in ("top_k", "top_p", "min_p") and parameter.default in (None, 0, -1):
            options[str(role)] = [parameter.default, *_OFF[str(role)]]
    for values in itertools.product(*options.values()):
        yield dict(zip(options, values, strict=True))


def _is_plain_when_off(sampler: _Sampler) -> bool:
    return sampler.is_near(sampler.distribution(_STEEP), softmax(_STEEP))


def _samples(sampler: _Sampler) -> bool:
    """Each setting does what its role does, unless its name says so; and something shows.

    Dividing by a number is too common to show a sampler, and so is picking the largest entry.
    """
    way, plain = sampler.way, sampler.distribution(_STEEP)
    if not (np.isfinite(plain).all() and (np.diff(_in_rank_order(plain)[[0, -1]]) < 0).all()):
        return False
    is_random = sampler.gives == "tokens" and plain.max() < 0.9
    if sampler.gives != "tokens" and not np.array_equal(plain, sampler.distribution(_STEEP)):
        return False
    roles = {**way.recipe.arguments, **way.roles}
    named = {str(role) for name, role in roles.items() if [role] == suggested(name, _NAMES)}
    shown = {name for name in sampler.off if _has_its_effect(sampler, name)}
    if sampler.off.keys() - shown - named:
        return False
    is_announced = "logits" in named and bool(named & {*sampler.off} - {"temperature"})
    return is_random or is_announced or bool(shown - {"temperature"})


def _in_rank_order(p: Array) -> Array:
    """The mean probability of the likeliest token, of the next, and so on."""
    mean: Array = np.take_along_axis(p, np.argsort(_RANKS), axis=1).mean(axis=0)
    return mean


def _has_its_effect(sampler: _Sampler, setting: str) -> bool:
    """Loosely, so that a filter that keeps one token too many still shows what it is."""
    steep, flat = (
        _in_rank_order(sampler.distribution(logits, **{setting: _TRIED[setting]}))
        for logits in (_STEEP, _FLAT)
    )
    kept, kept_if_flat = (int((p > 1e-9).sum()) for p in (steep, flat))
    plain = _in_rank_order(sampler.distribution(_STEEP))
    if steep[0] == 0:
        return False
    match setting:
        case "top_k":
            return kept == kept_if_flat and abs(kept - _TRIED[setting]) <= 1
        case "top_p":
            more = sampler.distribution(_FLAT, top_p=0.8) > 1e-9
            # Typical sampling keeps a given mass too, and leaves out a token that stands alone.
            spiked = sampler.distribution(_FLAT + 1.5 * (_RANKS == 0), top_p=0.4)
            if not _in_rank_order(spiked)[0]:
                return False
            return kept < kept_if_flat < more.sum(axis=1).min() < _WORDS
        case "min_p":
            return kept < _WORDS / 2 < kept_if_flat == _WORDS
        case "temperature":
            return kept_if_flat == _WORDS and bool(steep[0] > plain[0] + 0.1)
    return kept_if_flat == _WORDS and bool(steep[0] < plain[0] - 0.1 and steep[2] > steep[0])


def _binding(sampler: _Sampler) -> Binding:
    draws = sampler.gives == "tokens"
    keywords = [*sampler.off, *["history"] * sampler.way.takes("history"), *["draws"] * draws]
    make = with_signature(partial(sampler), ["logits"], keywords)
    is_slow = draws and not sampler.is_batched
    held = {"draws": [_DRAWS_ONE_BY_ONE], "batch": [1]} if is_slow else {}
    entry = entry_for(sampler.way.recipe, "sampler", make, str(sampler), held=held)
    return Binding(entry, sampler.way.recipe)
