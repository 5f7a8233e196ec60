"""All that a run needs to go on as if it had never stopped."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

from transformer_spec import InputError
from transformer_torch import storage
from transformer_torch.run_folder import RunFolder


class Diverged(InputError):
    """A loss or a weight is not finite."""


@dataclass
class Progress:
    """Batches are drawn from the seed and the epoch, and dropout from the seed and the step."""

    step: int = 0
    epoch: int = 0
    batches_of_epoch: int = 0
    target_tokens: int = 0
    train_seconds: float = 0.0
    minutes: float = 0.0
    checkpoint_step: int = 0
    checkpoint_minutes: float = 0.0
    best_loss: float = math.inf
    best_origin: str = ""
    piece_tokens: int = 0
    log_bytes: int = 0
    finished: bool = False


def save(
    run: RunFolder, model: nn.Module, optimisers: Sequence[Optimizer], progress: Progress
) -> None:
    tensors = dict(model.state_dict())
    for name, parameter in model.named_parameters():
        for optimiser in optimisers:
            tensors |= {f"{name}:{key}": x for key, x in optimiser.state.get(parameter, {}).items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise Diverged(f"the weights are not finite by step {progress.step}")
    progress.log_bytes = run.log.stat().st_size
    run.states.save(progress.step, tensors, keep=2, notes=asdict(progress))


def restore(
    run: RunFolder,
    model: nn.Module,
    optimisers: Sequence[Optimizer],
    say: Callable[[str], None],
    is_sound: Callable[[], bool],
) -> Progress:
    """From the newest state that is whole. After a divergence, the model must also be sound."""
    diverged = run.diverged.exists()
    initial = copy.deepcopy(model.state_dict()) if diverged else None
    for path in reversed(run.states.paths()):
        try:
            tensors, notes = storage.load_tensors(path)
            with storage.reading(path):
                progress = Progress(**notes)
        except InputError as error:
            say(str(error))
            continue
        model.load_state_dict({name: tensors[name] for name in model.state_dict()})
        if diverged and not is_sound():
            say(f"the run had already diverged at step {progress.step:,}")
            continue
        moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for label, tensor in tensors.items():
            name, _, key = label.partition(":")
            if key:
                moments[id(model.get_parameter(name))][key] = tensor.clone()
        for optimiser in optimisers:
            own = (p for group in optimiser.param_groups for p in group["params"])
            found = {index: moments[id(parameter)] for index, parameter in enumerate(own)}
            optimiser.load_state_dict(optimiser.state_dict() | {"state": found})
        return progress
    if initial:
        model.load_state_dict(initial)
        return Progress()
    # The first state is written before any weights, so starting afresh would overwrite results.
    if run.weights.exists():
        raise InputError(
            f"{run.path} can translate but cannot be continued: {run.states.folder} holds no "
            "usable state; choose another --out"
        )
    return Progress()
