"""A port in another language: the outputs of the original's modules, under those modules' names."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from transformer_conformance.harness.target_code import quiet
from transformer_conformance.observing.calls import Call, tensors_in
from transformer_conformance.observing.subject import Subject
from transformer_conformance.porting.original.comparing import call_of, made_up_examples
from transformer_conformance.porting.original.result import Comparison
from transformer_conformance.records.dtypes import Array, DType
from transformer_conformance.records.exceptions import Raised
from transformer_spec import InputError

RESULT = "output"
_FLOAT32_ROOM, _ROUNDING_ROOM = 1e-4, 8
"""For the error as a share of the output: at least the first, and the second times the roundoff."""

Visit = Callable[[str, Tensor], None]


def activations_of(original: nn.Module) -> dict[str, Array]:
    """Made-up ids under its arguments' names, and the output of each module that runs once."""
    failure = None
    for example in made_up_examples(original):
        call = call_of(original, example)
        try:
            outputs = _outputs(original, call)
        except Raised as raised:
            failure = failure or raised
            continue
        found = {name: x.cpu().numpy() for name, x in call.tensors.items()}
        return found | {name: x.float().cpu().contiguous().numpy() for name, x in outputs.items()}
    raise InputError(f"called with made-up ids, the original {failure and failure.message}")


def compare_dump(
    dump: Mapping[str, Array], original: nn.Module, name: str, dtype: DType
) -> Comparison:
    """Each dumped output then takes the original's place, so an error is not blamed twice."""
    ids = {key: torch.tensor(x).long() for key, x in dump.items() if x.dtype.kind in "iu"}
    if not ids:
        raise InputError("the dump holds no ids; write the original's with --write, and keep them")
    call = Call.of(original, ids)
    try:
        expected = _outputs(original, call)
    except Raised as raised:
        raise InputError(f"called with the dump's ids, the original {raised.message}") from raised
    for key in dump.keys() - ids.keys():
        if key not in expected:
            raise InputError(f"the original has no output {key!r}; --write gives all of its names")
        if dump[key].size != expected[key].numel():
            raise InputError(f"{key} has shape {dump[key].shape}, not {tuple(expected[key].shape)}")

    budgets, room = {}, max(_FLOAT32_ROOM, _ROUNDING_ROOM * dtype.roundoff)

    def judge(key: str, x: Tensor) -> None:
        if key in dump and key in expected:
            got = torch.tensor(dump[key].astype(np.float64)).reshape(x.shape)
            error = (got - x.double().cpu()).nan_to_num(torch.inf).norm()
            budgets[key] = float(error / (room * x.double().norm().cpu())) if error else 0.0
            x.copy_(got.nan_to_num())

    _run(original, call, judge)
    first = next((key for key, used in budgets.items() if used > 1), None)
    unjudged = () if RESULT in dump else (f"the result, since the dump has no {RESULT!r}",)
    return Comparison(
        original=name, dtype=dtype.name, budgets=budgets, first=first, unjudged=unjudged
    )


def _outputs(model: nn.Module, call: Call) -> dict[str, Tensor]:
    seen: list[tuple[str, Tensor]] = []
    _run(model, call, lambda name, x: seen.append((name, x.clone())))
    calls = Counter(name for name, _ in seen)
    return {name: x for name, x in seen if calls[name] == 1}


def _run(model: nn.Module, call: Call, visit: Visit) -> None:
    subject = Subject(model)
    with quiet(), _visiting(model, visit), subject.on_loan(0, fills_blanks=False):
        subject.run(call)


@contextmanager
def _visiting(model: nn.Module, visit: Visit) -> Iterator[None]:
    def hook(name: str, module: nn.Module, arguments: Any, output: Any) -> None:
        real = (x for _, x in tensors_in(output, depth=1) if x.is_floating_point())
        # An output that is a view of a weight must not be overwritten.
        stored = {x.untyped_storage().data_ptr() for x in (*module.parameters(), *module.buffers())}
        x = next(real, None)
        if x is not None and x.is_contiguous() and x.untyped_storage().data_ptr() not in stored:
            visit(name or RESULT, x)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(hook, name)))
        yield
