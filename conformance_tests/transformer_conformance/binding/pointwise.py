"""The components that treat each position alone: norm, feed-forward, embedding and dropout."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from transformer_conformance.binding.attempts import (
    Attempt,
    Binding,
    Failures,
    NoComponent,
    attempts,
    best,
)
from transformer_conformance.binding.bench import FIRST_WORD, Bench
from transformer_conformance.binding.call import Call
from transformer_conformance.binding.entries import as_block
from transformer_conformance.binding.grouping import Mismatch
from transformer_conformance.binding.modern import bind_modern
from transformer_conformance.binding.recipe import Built, Subject
from transformer_conformance.binding.wrapping import wrapping
from transformer_conformance.discovery.kinds import says
from transformer_conformance.records.exceptions import Unverifiable
from transformer_spec.variants import Choice

WITHIN_A_MODEL = "tokens with positions, which are compared only inside a model"


def bind_pointwise(subject: Subject) -> Binding:
    failures = Failures(subject)
    found = attempts(failures, lambda built: "ids" if subject.kind == "embedding" else "states")
    return best(failures, (_bind(attempt, bench) for attempt, bench in found))


def of_one_array(call: Call) -> Any:
    def calling(built: Built) -> Any:
        return lambda x: call.run(built, {"query": x}, {}, {})

    return calling


def _bind(attempt: Attempt, bench: Bench) -> Binding:
    kind, call = attempt.subject.kind, attempt.call
    settled: dict[str, Choice] = {}
    called = str(call).replace("=query", "")
    if kind == "feed_forward":
        with suppress(Mismatch):
            return bind_modern(attempt, bench, "gated_feed_forward", of_one_array(call), called)
        settled = wrapping(bench, call)
    elif kind == "embedding":
        settled = _gain(attempt, bench)
    elif kind == "dropout" and not attempt.subject.definition.is_class:
        raise Unverifiable("a dropout function has no mode to switch; write an adapter")
    binding = as_block(
        attempt,
        bench,
        kind,
        of_one_array(call),
        settled=settled,
        called=called,
    )
    output = bench.run(call)
    narrower = output is None or output.shape[-1] != bench.config.d_model
    return replace(binding, blemishes=binding.blemishes + 8 * narrower)


def _shapes(built: Built) -> list[tuple[int, ...]]:
    return [tuple(x.shape) for x in built.library.parameters(built.module).values()]


def _gain(attempt: Attempt, bench: Bench) -> dict[str, Choice]:
    """A bare lookup is right where the code around it scales the result."""
    output = bench.run(attempt.call, {"query": np.full_like(bench.arrays["query"], FIRST_WORD)})
    if output is None or not np.allclose(output, output[0, 0]):
        raise NoComponent(WITHIN_A_MODEL)
    dropping = attempt.build(replace(bench.config, dropout=0.1))
    if _shapes(dropping) != _shapes(bench.built):
        raise NoComponent("its rows depend on the rate of dropout, so they are not tokens")
    bare = any(np.isclose(table, output[0, 0, 0]).any() for table in bench.weights.values())
    users = attempt.subject.users
    given = (part for user in users for part in user.direct_uses if says("emb", part.mentions))
    callers = {*users, *given} - {attempt.subject.definition}
    bodies = [
        re.sub(r"(?s)def (__init__|\w*init\w*)\(.*?(?=\n    def |$)", "", user.code)
        for user in callers
    ]
    scaled = any(re.search(r"sqrt|0\.5|scale", body) for body in bodies)
    return {"embedding_gain": "caller"} if bare and scaled else {}
