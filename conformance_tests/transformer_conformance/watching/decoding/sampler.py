"""The distribution that a script draws from, measured by running its own code on other logits."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from transformer_conformance.watching.decoding.draws import NotADraw, forced_draw, require_one_draw
from transformer_conformance.watching.decoding.steps import Step
from transformer_conformance.watching.ledger import Ledger
from transformer_conformance.watching.recording.tape import Tape
from transformer_reference.attention import softmax
from transformer_reference.sampling import keep_min_p, keep_top_k, keep_top_p
from transformer_reference.weights import Array

Mask = NDArray[np.bool_]
_TOKENS, _TRIALS, _FAR_BELOW = 12, 64, -60.0


class Sampler:
    """Every position gets the same logits, and only some `tokens` have any probability."""

    def __init__(self, tape: Tape, tokens: Tensor) -> None:
        self.tape, self.tokens = tape, tokens

    def run(self, scores: Array) -> tuple[Array, list[Tensor]]:
        """The weights of the draw, largest first, and the choices if it gives the first."""
        logits = torch.full_like(self.tape.logits, _FAR_BELOW)
        logits[..., self.tokens] = torch.from_numpy(scores).to(logits)
        weights, choices = forced_draw(self.tape, logits)
        ranked = weights.topk(min(len(scores), len(weights))).values.numpy()
        return np.pad(ranked, (0, len(scores) - len(ranked))), choices

    def chooses(self, index: int) -> bool:
        """Whether this token is the choice when it alone is likely, and the draw agrees."""
        scores = np.where(np.arange(len(self.tokens)) == index, 0.0, -9.0)
        return any((choice == int(self.tokens[index])).any() for choice in self.run(scores)[1])


def judge_sampler(ledger: Ledger, step: Step) -> None:
    tape, at = step.tape, step.entry.line
    require_one_draw(tape)
    # A penalty or a ban applies to the tokens of the prompt, and to special ones at the edges.
    width = tape.logits.shape[-1]
    free = torch.tensor(sorted({*range(1, width - 1)} - {*step.given.flatten().tolist()}))
    if len(free) < 6:
        raise NotADraw("too few tokens are outside the prompt")
    order = torch.randperm(len(free), generator=torch.Generator().manual_seed(0))
    sampler = Sampler(tape, free[order[:_TOKENS]])
    chosen = [sampler.chooses(index) for index in range(len(sampler.tokens))]
    if sum(chosen) < 6:
        message = "a token that has nearly all the probability is not the one that is chosen"
        ledger.differs("STEP-5", "draw-misplaced", message, at)
        return
    sampler = Sampler(tape, sampler.tokens[torch.tensor(chosen)])
    rng = np.random.default_rng(0)
    spreads = np.geomspace(0.1, 3, _TRIALS)[:, None]
    scores = torch.from_numpy(rng.normal(size=(_TRIALS, len(sampler.tokens))) * spreads)
    trials = scores.to(tape.logits.dtype).double().numpy()
    weights = np.stack([sampler.run(trial)[0] for trial in trials])
    tolerance = 1e-3 if tape.logits.element_size() >= 4 else 0.15
    _judge_distribution(ledger, -np.sort(-trials), weights, tolerance, at)


def _judge_distribution(
    ledger: Ledger, scores: Array, weights: Array, tolerance: float, at: str
) -> None:
    """Both are (trials, tokens), with the likeliest token first."""
    kept = weights > 0
    if not kept[:, 1].any():
        ledger.holds("STEP-5")
        ledger.state("decoding", "sampler", "only the likeliest token")
        return
    pairs = kept & (weights > 1e-12) & (scores < scores[:, :1] - 0.02)
    with np.errstate(all="ignore"):
        gaps, odds = (scores[:, :1] - scores)[pairs], np.log(weights[:, :1] / weights)[pairs]
        temperature = float(np.median(gaps / odds))
        error = np.abs(odds - gaps / temperature) / (1 + odds)
    totals = weights.sum(1)
    if not (0 < temperature < np.inf and np.quantile(error, 0.98) < tolerance):
        is_flat = np.median(odds[gaps > 2]) < 1.5
        message = "the odds of two tokens are not exp(difference of logits / T) for any T"
        ledger.differs("STEP-5", "sampled-softmax-twice" if is_flat else "draw-skewed", message, at)
    elif np.ptp(totals) < tolerance and abs(totals[0] - 1) > 5 * tolerance:
        message = f"the probabilities are scaled by {totals[0]:.3g}, which changes no draw"
        ledger.fails("STEP-5", "temperature-misapplied", message, at)
    elif (rule := _truncation(scores, kept, temperature, _RIGHT)) is not None:
        ledger.holds("STEP-5")
        ledger.state("decoding", "sampler", f"temperature {temperature:.3g}{rule}")
    elif tolerance < 0.01 and (rule := _truncation(scores, kept, temperature, _SHORT)):
        message = f"the tokens that are kept never reach the nucleus's mass{rule}"
        ledger.fails("STEP-5", "top-p-drops-crossing", message, at)
    else:
        ledger.state("decoding", "sampler", f"temperature {temperature:.3g}")
        ledger.skip("tokens are cut off by a rule that the spec does not have", "STEP-5")


def _short_nucleus(logits: Array, mass: float) -> Array:
    """It drops the token that crosses `mass`. The logits are in descending order."""
    keep = np.cumsum(softmax(logits), axis=-1) <= mass
    keep[:, 0] = True
    return np.where(keep, logits, -np.inf)


Filters = dict[str, Callable[[Array, float], Array]]
_RIGHT: Filters = {"top-p": keep_top_p, "min-p": keep_min_p}
_SHORT: Filters = {"top-p": _short_nucleus}


def _truncation(scores: Array, kept: Mask, temperature: float, filters: Filters) -> str | None:
    """Names the top-k, and the one of `filters` after it, that keep just these tokens."""
    most, width = int(kept.sum(1).max()), scores.shape[1]
    if kept[:, :most].all():
        return f", top-k {most}" if most < width else ""
    for k in range(width, most - 1, -1):
        # Some samplers cut first, and apply the temperature afterwards.
        for logits in (keep_top_k(scores / temperature, k), keep_top_k(scores, k)):
            for name, keep in filters.items():
                if (value := _setting(keep, logits, kept)) is not None:
                    return f"{f', top-k {k}' if k < width else ''}, {name} {value:.2g}"
    return None


def _setting(keep: Callable[[Array, float], Array], logits: Array, kept: Mask) -> float | None:
    """By bisection: the number of tokens that a filter keeps is monotonic in its setting."""
    low, high = 1e-6, 1 - 1e-6
    rises = np.isfinite(keep(logits, high)).sum() > np.isfinite(keep(logits, low)).sum()
    for _ in range(24):
        value = (low + high) / 2
        own = np.isfinite(keep(logits, value))
        if own.sum() == kept.sum():
            return value if (own == kept).all() else None
        low, high = (value, high) if (own.sum() < kept.sum()) == rises else (low, value)
    return None
