"""Two cores that treat each position alone, and are no activation."""

import torch

from transformer_conformance.observing.parts.attention_columns import NotAttention, value_columns
from transformer_conformance.observing.parts.attention_form import Core
from transformer_conformance.observing.parts.comparing import Sample
from transformer_conformance.observing.tracing.graph import Node
from transformer_conformance.observing.tracing.norm_search import is_close, noise
from transformer_conformance.observing.tracing.stretch import Stretch
from transformer_conformance.records.dtypes import FLOAT32


def is_shared_gate(stretch: Stretch) -> Node | None:
    """The node that it scales, if it is sigmoid(one number for each token) times that node."""
    if sorted(view.width for view in stretch.inputs) != [1, stretch.output.width]:
        return None
    inputs = [3 * noise(view) for view in stretch.inputs]
    arrays = sorted((x.numpy() for x in inputs), key=lambda x: x.shape[1])
    sample = Sample(arrays, stretch(*inputs).numpy(), FLOAT32)
    if sample.matches(lambda ref, gate, x: ref.sigmoid(gate) * x):
        return max(stretch.inputs, key=lambda view: view.width).node
    return None


def copies_its_values(stretch: Stretch) -> bool:
    """It is given queries and keys too, but as if each position were a sequence of its own."""
    core = Core(stretch)
    try:
        values = value_columns(core)
    except NotAttention:
        return False
    x = torch.randn(core.shape, dtype=torch.float64)
    return core.shape[1] > stretch.output.width and is_close(core(x), x[:, values])
