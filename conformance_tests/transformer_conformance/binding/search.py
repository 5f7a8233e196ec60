"""A beam search that is written for its author's own model, run on the suite's instead."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from transformer_conformance.binding import hints
from transformer_conformance.binding.attempts import Binding, Failures, best
from transformer_conformance.binding.bench import FIRST_WORD
from transformer_conformance.binding.entries import entry_for
from transformer_conformance.binding.hints import Fixed
from transformer_conformance.binding.recipe import (
    PROBE,
    Recipe,
    Subject,
    Value,
    parameters_of,
)
from transformer_conformance.discovery.kinds import says
from transformer_conformance.harness.target_code import target_code
from transformer_conformance.harness.toy_model import NativePredictor, ToyModel
from transformer_conformance.libraries.base import Library
from transformer_conformance.records.dtypes import FLOAT32
from transformer_conformance.records.exceptions import Raised, Unverifiable
from transformer_reference.decoding import length_limit
from transformer_spec import END, PAD, START

_SOURCE = (
    r"(src|source|input|inputs|sentence|x|tokens|enc\w* input)( (seq|ids|tokens|tensor|batch))?"
)
_TOKENS = r"(?!.*(size|idx|index|id|len)).*\b(src|trg|tgt|vocab\w*|tokenizer|field|dictionary)\b.*"
_ADVICE = "write an adapter, as under 'Beam search' in docs/adapters.md"


class _Model:
    """Any attribute of it, called with ids that begin with START, is the decoder.

    Called with other ids it is an encoder, and with real numbers a projection that changes nothing.
    """

    def __init__(self, library: Library, decode: Any, in_tuple: bool) -> None:
        self._library, self._decode, self._in_tuple = library, decode, in_tuple

    def __getattr__(self, name: str) -> "_Model":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        library = self._library
        arrays = [x for x in (*args, *keywords.values()) if library.is_array(x)]
        ids = [x for x in arrays if x.ndim == 2 and library.dtype_name(x) in ("int64", "int32")]
        if not ids:
            return arrays[0] if arrays else self
        prefixes = [x for x in ids if (x[:, 0] == START).all()]
        zeros = library.array(np.zeros((*ids[0].shape, PROBE.d_model)), FLOAT32)
        result = self._decode(prefixes[0]) if prefixes else zeros
        return (result, None) if self._in_tuple else result


class _Tokens:
    """A vocabulary, field or tokenizer in which each id is spelled as its number."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self if (own := _reserved(name)) is None else own

    def __call__(self, token: Any) -> Any:
        return _reserved(token) if isinstance(token, str) else str(int(token))

    __getitem__ = __call__


def _reserved(name: str) -> int | None:
    spellings = {START: r"sos|bos|start|<s>|init", END: r"eos|\bend|</s>", PAD: r"pad"}
    return next((own for own, spelt in spellings.items() if re.search(spelt, name.lower())), None)


@dataclass(frozen=True)
class _Way:
    subject: Subject
    method: str | None
    in_tuple: bool
    taken: set[str]

    def search(self, model: Any, sentence: int, length: int, beam: int, alpha: float) -> list[int]:
        subject, library = self.subject, self.subject.library
        # A search that normalises nothing expects that of its model.
        raw = says(r"soft ?max|logsumexp", subject.definition.all_mentions)

        def decode(prefixes: Any) -> Any:
            logits = model.decode(sentence, prefixes)
            return (
                logits
                if raw
                else logits
                - library.namespace.log(library.namespace.exp(logits).sum(-1))[..., None]
            )

        extra = {
            "model": _Model(library, decode, self.in_tuple),
            "beam": beam,
            "alpha": alpha,
            "source": library.array(np.full((1, length), FIRST_WORD), FLOAT32),
            "mask": library.array(np.ones((1, 1, length), bool), FLOAT32),
        }
        config = replace(PROBE, vocab_size=model.vocab_size, max_length=length_limit(length) + 1)
        built = self.recipe().build(config, **extra)
        if self.method:
            built = replace(built, function=getattr(built.module, self.method))
        return _ids(library, built.call(self.roles(built.function), {}))

    def recipe(self) -> Recipe:
        subject = self.subject
        loaded = subject.load(subject.sizes(PROBE, set(), {}))
        return Recipe(
            subject, self.roles(loaded) if subject.definition.is_class else {}, taken=self.taken
        )

    def roles(self, function: Any) -> dict[str, Value]:
        roles: dict[str, Value] = {}
        for parameter in parameters_of(function):
            name, required = parameter.name, parameter.default is parameter.empty
            if required and hints.matches(_SOURCE, name) and "source" not in roles.values():
                roles[name] = "source"
            elif required and hints.matches(hints.MASK, name):
                roles[name] = "mask"
            elif required and hints.matches(_TOKENS, name) and _reserved(name) is None:
                roles[name] = Fixed(_Tokens())
            elif (options := self.subject.options(parameter)) is not None:
                roles[name] = next(iter(options), Fixed(None))
        return roles


def _ids(library: Library, result: Any) -> list[int]:
    """The first hypothesis, without START and END."""
    while isinstance(result, tuple | list) and result and not isinstance(result[0], int | str):
        result = result[0]
    if isinstance(result, str):
        result = result.split()
    if library.is_array(result):
        result = result.reshape(-1, result.shape[-1])[0]
    ids = [int(token) for token in result]
    return list(itertools.takewhile(END.__ne__, ids[ids[:1] == [START] :]))


def bind_search(subject: Subject) -> Binding:
    failures = Failures(subject)
    try:
        return best(failures, _bindings(failures))
    except Unverifiable as error:
        raise Unverifiable(f"it does not run on a made-up model; {_ADVICE}") from error


def _bindings(failures: Failures) -> Iterator[Binding]:
    subject, definition = failures.subject, failures.subject.definition
    public = re.findall(
        r"def ((?!_)\w*(?:translate|search|decode|generate)\w*|forward|__call__)\(", definition.code
    )
    methods: Sequence[str | None] = public if definition.is_class else [None]
    # With one word far likelier than the rest at each step, any search finds the greedy path.
    toy = NativePredictor(ToyModel(0, 5, 4, 8.0), [0], subject.library)
    for method, in_tuple in itertools.product(methods, (True, False)):
        way = _Way(subject, method, in_tuple, set())
        try:
            with target_code():
                found = way.search(toy, 0, 3, 2, 0.0)
        except Raised as error:
            failures.note(definition.name, error)
            continue
        if found and {"model", "beam", "source"} <= way.taken:
            yield _binding(way)


def _binding(way: _Way) -> Binding:
    def make(model: Any, lengths: Sequence[int], beam: int, alpha: float) -> Any:
        return [(way.search(model, i, n, beam, alpha), None) for i, n in enumerate(lengths)]

    recipe, free = way.recipe(), "alpha" in way.taken
    entry = entry_for(
        recipe,
        "beam_search",
        make,
        f"{way.method or 'a function'}, on a made-up model",
        settled={} if free else {"fixed_alpha": "0"},  # The checks measure which it is.
        tentative=f"it finds other hypotheses than the spec's search, in no known way; {_ADVICE}",
    )
    return Binding(entry, recipe)
