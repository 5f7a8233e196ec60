"""Adam and AdamW as PyTorch optimisers, and the clipping of gradients."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from inspect import Parameter
from typing import Any

import numpy as np

from transformer_conformance.binding.attempts import Binding, Failures
from transformer_conformance.binding.entries import entry_for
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
from transformer_conformance.records.dtypes import FLOAT32, Array
from transformer_conformance.records.exceptions import Raised
from transformer_reference.training import BETA_1, BETA_2, EPSILON

_OF_ADAM: Named = [
    (r"lr|(learning )?rate|alpha", ["rate"]),
    (r"betas", ["betas"]),
    (r"beta ?1|b1", ["beta_1"]),
    (r"beta ?2|b2", ["beta_2"]),
    (r"eps|epsilon", ["eps"]),
    (r"weight decay( rate)?|wd|decay", ["weight_decay"]),
    (r"(\w+ )?param(eter)?s", ["parameters"]),
]
_ADAM = r"^(\w{2,} )*adam( w)?( optimi[sz]er)?$"
"""Not NAdam or RAdam."""
_RATE = 0.1
_GRADIENTS = [np.array([3.0, -4.0, 1.0]), np.array([-2.0, 6.0, 5.0])]


def adam_bindings(failures: Failures) -> Iterator[Binding]:
    subject = failures.subject
    if subject.library.name != "torch" or not subject.definition.is_class:
        return
    is_named = says(_ADAM, [subject.definition.name]) or subject.pin.component
    if subject.definition.is_module or not (is_named or "grad" in subject.definition.all_mentions):
        return

    def options(parameter: Parameter) -> Sequence[Value | None]:
        return suggested(parameter.name, _OF_ADAM) or usual(subject, parameter) or ["parameters"]

    def native(x: Array) -> Any:
        return subject.library.array(x, FLOAT32)

    start = _adam_settings(native(np.zeros(3)).requires_grad_(), _RATE)
    for way in ways(failures, options, start, "step"):
        make = partial(_adam, way)
        try:
            with target_code():
                steps = [
                    subject.library.numpy(
                        make(native(np.zeros(3)), [*map(native, g)], [_RATE] * len(g))
                    )
                    for g in (_GRADIENTS[:1], [10 * _GRADIENTS[0]], _GRADIENTS)
                ]
        except Raised as error:
            failures.note(way.recipe, error)
            continue
        has_betas = way.takes("betas") or way.takes("beta_2")
        if steps[0].all() and (is_named or (has_betas and _is_adaptive(*steps))):
            taken = [name for name in ("eps", "weight_decay") if way.takes(name)]
            arrays = ["parameter", "gradients", "rates"]
            make = with_signature(make, arrays, ["betas"] * has_betas + taken)
            yield Binding(entry_for(way.recipe, "adam", make, "as an optimiser"), way.recipe)


def _adam_settings(parameter: Any, rate: float, **given: Any) -> dict[str, Any]:
    settings = {"betas": (BETA_1, BETA_2), "eps": EPSILON, "weight_decay": 0.0} | given
    settings["beta_1"], settings["beta_2"] = settings["betas"]  # type: ignore[misc]
    return {"parameters": [parameter], "rate": rate, **settings}


def _adam(way: Way, parameter: Any, gradients: Any, rates: Any, **given: Any) -> Any:
    parameter = parameter.clone().requires_grad_()
    built = way.build(**_adam_settings(parameter, rates[0], **given))
    (rate_name,) = [name for name, role in way.recipe.arguments.items() if role == "rate"]
    for gradient, rate in zip(gradients, rates, strict=True):
        parameter.grad = gradient.clone()
        if hasattr(built.module, "param_groups"):
            group = built.module.param_groups[0]
            group["lr" if "lr" in group else rate_name] = rate
        else:
            getattr(built.module, rate_name)  # Code that keeps it elsewhere cannot be driven.
            setattr(built.module, rate_name, rate)
        built.call(way.roles, {})
    return parameter.detach()


def _is_adaptive(first: Array, of_larger: Array, after_two: Array) -> bool:
    """Its first step is the rate, against the gradient's sign. Unlike Lion's, its second is not."""
    is_signed = np.allclose(first, -_RATE * np.sign(_GRADIENTS[0]), rtol=1e-3)
    is_graded = np.ptp(np.abs(after_two - first)) > 1e-3 * np.abs(first[0])
    return bool(is_signed and np.allclose(first, of_larger, rtol=1e-3) and is_graded)


Clip = Callable[[Sequence[Any], float], Sequence[Any]]


def clipping_bindings(failures: Failures) -> Iterator[Binding]:
    subject = failures.subject
    if subject.definition.is_class or subject.library.name == "jax":
        return

    def options(parameter: Parameter) -> Sequence[Value | None]:
        if is_required(parameter):
            return ["gradients", "limit"]
        is_limit = type(parameter.default) in (int, float) and parameter.default >= 0.01
        return [None, "limit"] if is_limit and "type" not in parameter.name else [None]

    in_place = subject.library.name == "torch" and "grad" in subject.definition.all_mentions
    forms = ["parameters", "a module"] * in_place + ["a list", "a dictionary"]
    for way in ways(failures, options, {}):
        for form in forms if way.takes("gradients") and way.takes("limit") else ():
            make = with_signature(partial(_clipped, way, form), ["gradients", "limit"])
            try:
                with target_code():
                    is_clipping = _clips(subject, make)
            except Raised as error:
                failures.note(way, error)
                continue
            if is_clipping:
                entry = entry_for(way.recipe, "gradient_clipping", make, f"{way}; takes {form}")
                yield Binding(entry, way.recipe)


def _clipped(way: Way, form: str, gradients: Sequence[Any], limit: float) -> Sequence[Any]:
    if form in ("parameters", "a module"):
        nn = way.recipe.subject.library.namespace.nn
        parameters = [nn.Parameter(0 * gradient) for gradient in gradients]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        module = nn.ParameterList(parameters) if form == "a module" else None
        way.run(gradients=module or parameters, limit=limit)
        return [parameter.grad for parameter in parameters]
    named = {f"w{index}": gradient for index, gradient in enumerate(gradients)}
    given = named if form == "a dictionary" else list(gradients)
    result = way.run(gradients=given, limit=limit)
    # It may return the norm, beside the gradients or with them changed in place.
    results = [*result, given] if isinstance(result, tuple) else [result, given]
    found = next(each for each in results if isinstance(each, type(given)))
    return list(found.values() if isinstance(found, dict) else found)


def _clips(subject: Subject, clip: Clip) -> bool:
    """Large gradients shrink along their directions, to a size that grows with the limit alone."""
    library = subject.library

    def run(scale: float, limit: float) -> Array:
        natives = [library.array(scale * gradient, FLOAT32) for gradient in _GRADIENTS]
        return np.stack([library.numpy(gradient) for gradient in clip(natives, limit)])

    usual_size, of_larger, looser, of_small = run(1, 0.5), run(2, 0.5), run(1, 1.0), run(0.01, 0.5)
    factors = usual_size / _GRADIENTS
    shrinks = np.all((factors > 0) & (factors < 1)) and np.allclose(factors, factors[:, :1], 1e-3)
    is_bounded = np.all(np.abs(of_larger) < 1.01 * np.abs(usual_size))
    is_bounded &= np.all(np.abs(looser) > 1.1 * np.abs(usual_size))
    # Scaling to a given length is a function of its own, unless it is called clipping.
    spares = np.allclose(of_small, 0.01 * np.array(_GRADIENTS), 1e-3)
    return bool(shrinks and is_bounded and (spares or says("clip", [subject.definition.name])))
