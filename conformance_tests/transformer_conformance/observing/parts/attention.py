"""Attention: measuring its form, confirming that on fresh values, and judging what was measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.parts import attention_columns as probes
from transformer_conformance.observing.parts.attention_columns import NotAttention
from transformer_conformance.observing.parts.attention_faults import (
    likely_forms,
    mistakes,
    scale_fault,
    without_a_capped_fill,
)
from transformer_conformance.observing.parts.attention_form import (
    AttentionForm,
    Columns,
    Core,
    Padding,
)
from transformer_conformance.observing.parts.attention_scores import with_scores
from transformer_conformance.observing.parts.comparing import (
    Sample,
    dtype_of,
    is_within_budget,
    rounded,
    tidy,
)
from transformer_conformance.observing.parts.frequencies import Rotary, judge_rotation
from transformer_conformance.observing.parts.score_bias import judge_bias
from transformer_conformance.observing.tracing.graph import Node, Place
from transformer_conformance.observing.tracing.stretch import Stretch


@dataclass(frozen=True, eq=False)
class Attention:
    core: Core
    form: AttentionForm
    is_sound: bool
    """Whether the form reproduces it with no fault planted."""
    rotary: Rotary | None = None
    bias: str = ""

    @property
    def place(self) -> Place:
        return self.core.stretch.place

    @property
    def key_heads(self) -> int:
        return len(torch.unique(self.form.columns.key, dim=0))

    @property
    def is_latent(self) -> bool:
        """Whether a key is joined from two products, or holds the latent itself."""
        columns = self.form.columns
        return columns.is_absorbed or len(torch.unique(self.core.input_of[columns.key[0]])) > 1

    @property
    def score_multiplier(self) -> float:
        """Beside 1 / √d_k."""
        return tidy(self.form.scale * math.sqrt(self.form.d_k), _tolerance(self.core))

    def source(self, columns: torch.Tensor) -> Node:
        """The node that holds the first of these columns."""
        return self.core.stretch.inputs[int(self.core.input_of[columns[0, 0]])].node

    def __str__(self) -> str:
        form, heads = self.form, self.form.columns.heads
        details = [
            f"{heads} heads over {self.key_heads}" if self.key_heads < heads else f"{heads} heads",
            "latent" if self.is_latent else "",
            "QK-norm" if len(self.core.stretch.bypassed) > 1 else "",
            "" if self.score_multiplier == 1 else f"scale {tidy(form.scale, 1e-3):g}",
            f"rotary ({self.rotary})" if self.rotary else "",
            self.bias,
            f"scores capped at {form.cap:g}" if form.cap else "",
            f"inputs clamped at {form.limit:g}" if form.limit else "",
            "" if form.sinks is None else "sinks",
            "" if form.columns.gate is None else "output gate",
        ]
        return ", ".join(filter(None, details))


def measure_attention(stretch: Stretch, padding: Padding) -> tuple[AttentionForm | None, bool]:
    """As much of its form as the probes can read, and whether the reference confirms that."""
    core = Core(stretch)
    try:
        form = _resting_form(core, padding)
    except NotAttention:
        return None, False
    try:
        form = with_scores(core, form, _tolerance(core))
    except NotAttention:
        return form, False
    given = (x.view.value for x in stretch.sources if x.argument and not x.is_real)
    positions = [x.flatten().cpu().numpy() for x in given if x.numel() == len(form.allowed)]
    positions += [(~x).cumsum() for length, x in padding.items() if length == len(form.allowed)]
    forms = [form]
    if form.rotation:
        forms += [replace(form, rotation=replace(form.rotation, positions=x)) for x in positions]
    for candidate in forms:
        if _sample(core, candidate).matches(candidate.formula, candidate.reference()):
            return candidate, True
    return form, False


def judge_sound_attention(stretch: Stretch, form: AttentionForm, ledger: Ledger) -> Attention:
    core = Core(stretch)
    sample = _sample(core, form, precise=False)
    difference = sample.difference(form.formula, form.reference())
    if is_within_budget(difference):
        ledger.holds("MHA-1", difference.units)
    else:
        ledger.breaks("MHA-1", sample.described(difference), stretch.place, detail=str(difference))
    return _judged(core, form, True, ledger)


def explain_attention(
    stretch: Stretch,
    measured: AttentionForm | None,
    siblings: Sequence[Attention],
    searches: bool,
    padding: Padding,
    ledger: Ledger,
) -> Attention | None:
    """None if nothing shows that it is meant to be attention. `searches` is for a known fault."""
    core = Core(stretch)
    if core(core.zeros()).nan_to_num().any():
        return None  # It has values of its own, such as those of a cache.
    if measured and (meant := without_a_capped_fill(measured)):
        message = f"hidden keys get the score −{meant.cap:g}, and keep a weight"
        ledger.breaks("KER-5", message, stretch.place, "cap-after-mask")
        return _judged(core, meant, False, ledger)
    shapes = [(view.rows, view.width) for view in (*stretch.inputs, stretch.output)]
    alike = [
        other.form
        for other in siblings
        if shapes
        == [(v.rows, v.width) for v in (*other.core.stretch.inputs, other.core.stretch.output)]
    ]
    if stretch.parameters and not alike:
        return None  # It has learned numbers that no form explains.
    inputs = _fresh_inputs(core, 1.0)
    got = core(inputs)
    for likely in likely_forms(core, measured, alike[:1] + alike[-1:], padding) if searches else ():
        sample = _sample_of(likely, inputs, got, stretch.table_dtype)
        for fault, form, replacements in mistakes(likely):
            if sample.matches(form.formula, form.reference(*replacements)):
                difference = sample.difference(likely.formula, likely.reference())
                if is_within_budget(difference):
                    break  # At these sizes the fault changes nothing.
                message = f"the attention's {sample.described(difference)}"
                ledger.breaks("MHA-1", message, stretch.place, fault, detail=str(difference))
                return _judged(core, likely, False, ledger)
    if not (nearest := measured or next(iter(alike), None)):
        return None
    sample = _sample_of(nearest, inputs, got, stretch.table_dtype)
    difference = sample.difference(nearest.formula, nearest.reference())
    message = f"the attention's {sample.described(difference)}"
    if is_within_budget(difference):
        return None  # It departs only on the sharper scores that were to confirm it.
    ledger.differs("MHA-1", message, stretch.place, detail=str(difference))
    return Attention(core, nearest, is_sound=False)


def _resting_form(core: Core, padding: Padding) -> AttentionForm:
    """The heads, and all that shows when every score is 0: the mask, a bias and sinks."""
    values = probes.value_columns(core)
    output = probes.head_outputs(core, values)
    weights = probes.resting_weights(core, values[output], output).nan_to_num().numpy()
    # A key that a finite fill hides keeps a weight that no float32 could hold.
    allowed = (weights > 1e-40 * weights.max(-1, keepdims=True)).any(0)
    is_real = ~padding.get(len(allowed), np.zeros(len(allowed), bool))
    rows = np.flatnonzero(allowed.any(1) & is_real)
    if not len(rows) or (weights < 0).any():
        raise NotAttention
    widest = int(max(rows, key=lambda row: (allowed[row].sum(), row)))
    columns = probes.scoring_columns(core, values[output], output, widest)
    weights = weights if columns.gate is None else 2 * weights

    own = [
        row if row < len(seen) and seen[row] else seen.argmax() for row, seen in enumerate(allowed)
    ]
    factor = tidy(probes.value_factor(core, columns, widest, int(own[widest])), 1e-4)
    if not factor > 0:
        raise NotAttention
    weights = weights / factor
    baseline = weights[:, np.arange(len(allowed)), own][..., None]
    bias = np.where(allowed, np.log(weights / baseline), 0.0)
    missing = 1 - weights[:, widest].sum(-1)
    return AttentionForm(
        columns,
        allowed,
        columns.d_k**-0.5,
        bias=bias if (np.abs(bias[:, rows]) > 1e-9).any() else None,
        sinks=np.log(missing / baseline[:, widest, 0]) if (missing > 1e-12).all() else None,
        value_factor=factor,
        limit=tidy(probes.value_limit(core, columns, widest)),
        judged_rows=rows,
    )


def _judged(core: Core, form: AttentionForm, is_sound: bool, ledger: Ledger) -> Attention:
    stretch, tolerance = core.stretch, _tolerance(core)
    rotary = None
    if form.rotation:
        rotary = judge_rotation(form.rotation, form.d_k, tolerance, stretch.place, ledger)
    found = Attention(core, form, is_sound, rotary, judge_bias(form, stretch, tolerance, ledger))
    _judge_scale(found, ledger)
    _judge_groups(form.columns, stretch.place, ledger)
    if (factor := form.value_factor) != 1:
        message, choice = f"the values are multiplied by {factor:g}", ("weight_multiplier", factor)
        ledger.differs("MHA-1", message, stretch.place, choice=choice, constant=factor)
    if form.limit:
        message, choice = f"its inputs are clamped at {form.limit:g}", ("qkv_limit", form.limit)
        ledger.differs("MHA-1", message, stretch.place, choice=choice, constant=form.limit)
    if form.cap:
        ledger.holds("KER-5")
        ledger.chooses("score_cap", form.cap)
    if form.sinks is not None:
        ledger.holds("KER-8")
        ledger.chooses("attention_sinks", "present")
    if form.columns.gate is not None:
        ledger.chooses("output_gate", "present")
    ledger.covers(stretch.parameters)
    return found


def _judge_scale(attention: Attention, ledger: Ledger) -> None:
    form, multiplier, tolerance = attention.form, attention.score_multiplier, 1e-3
    choice = "score_multiplier", multiplier
    is_yarn = attention.rotary and attention.rotary.has_gain(multiplier)
    if multiplier == 1 or is_yarn or ledger.is_declared(*choice):
        ledger.holds("ATT-1")
        ledger.chooses(*choice)
        return
    tolerance = max(tolerance, _tolerance(attention.core))
    faults = scale_fault(form, attention.is_latent, tolerance)
    d_k, is_its_own = form.d_k, ledger.is_published or ledger.is_configured(form.scale)
    message = f"scores are multiplied by {form.scale:.4g}, where 1 / √{d_k} is {d_k**-0.5:.4g}"
    if {"scale-d-model", "scale-multiplied"}.intersection(faults) and not is_its_own:
        ledger.breaks("ATT-1", message, attention.place, *faults)
    else:
        ledger.differs(
            "ATT-1", message, attention.place, *faults, choice=choice, constant=form.scale
        )


def _judge_groups(columns: Columns, place: Place, ledger: Ledger) -> None:
    keys, values = (
        torch.unique(x, dim=0, return_inverse=True)[1] for x in (columns.key, columns.value)
    )
    groups, heads = int(keys.max()) + 1, torch.arange(columns.heads)
    if groups == columns.heads or not torch.equal(keys, values):
        if not torch.equal(keys, values) and groups == int(values.max()) + 1:
            ledger.breaks("KER-1", "a head reads one key head, and another's values", place)
    elif torch.equal(keys, heads * groups // columns.heads):
        ledger.holds("KER-1")
    else:
        message = f"the query heads read the key heads {keys.tolist()}"
        if torch.equal(keys, heads % groups):
            ledger.breaks("KER-1", message, place, "groups-tiled")
        else:
            ledger.differs("KER-1", message, place)


def _tolerance(core: Core) -> float:
    """For a constant that is read through the stretch's tables."""
    return 1e-5 if core.stretch.table_dtype == torch.float32 else 1e-2


def _fresh_inputs(core: Core, size: float) -> torch.Tensor:
    """Some rows give flat weights, and some sharp ones."""
    sizes = torch.logspace(-0.5, 0.4, core.shape[0])[torch.randperm(core.shape[0]), None]
    return rounded(torch.randn(core.shape) * sizes * size, core.stretch.dtype)


def _sample(core: Core, form: AttentionForm, precise: bool = True) -> Sample:
    x = _fresh_inputs(core, abs(form.scale * math.sqrt(form.columns.d_k)) ** -0.5)
    dtype = core.stretch.table_dtype if precise else core.stretch.dtype
    return _sample_of(form, x, core(x, precise), dtype)


def _sample_of(form: AttentionForm, x: torch.Tensor, y: torch.Tensor, dtype: torch.dtype) -> Sample:
    got = y[:, form.columns.output.flatten()].numpy()[form.judged_rows]
    x = x.clamp(-form.limit, form.limit) if form.limit else x
    return Sample([x.numpy()], got, dtype_of(dtype))
