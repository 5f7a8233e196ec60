"""The parts that train on a GPU. Packing is tested everywhere, and the rest where there is one."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from transformer_spec import PAD, Config
from transformer_torch.model import Transformer
from transformer_torch.packing import pack, packed_loss
from transformer_torch.recipe import Recipe
from transformer_torch.training import gradients
from transformer_torch.training.corpus import Batch
from transformer_torch.training.team import Team

TOY = Config(vocab_size=48, layers=2, d_model=32, d_ff=64, heads=2, d_k=16, d_v=16, dropout=0.0)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def _batch(pairs, longest, seed=0):
    rng = np.random.default_rng(seed)
    ids = rng.integers(1, TOY.vocab_size, (2, pairs, longest))
    return Batch(
        *np.where(np.arange(longest) < rng.integers(1, longest + 1, (2, pairs, 1)), ids, 0)
    )


def _flat(loss, model):
    return torch.cat([loss.view(1), *(p.grad.flatten() for p in model.parameters())]).detach().cpu()


def _plain(model, batch):
    model = copy.deepcopy(model).cpu().double()
    model.zero_grad()
    loss = model.loss(torch.tensor(batch.source), torch.tensor(batch.target), TOY.smoothing)
    loss.backward()
    return _flat(loss, model)


@pytest.mark.parametrize(("pairs", "longest"), [(1, 1), (300, 3), (40, 21), (70, 90), (3, 200)])
def test_packed_pairs_have_the_loss_and_gradient_of_padded_ones(pairs, longest):
    model, batch = Transformer(TOY).double(), _batch(pairs, longest)
    loss = packed_loss(model, torch.tensor(pack(batch.source, batch.target)), TOY.smoothing)
    loss.backward()
    torch.testing.assert_close(_flat(loss, model), _plain(model, batch), atol=1e-12, rtol=0)


def test_packing_leaves_little_room_unused():
    full = np.ones((1900, 13), np.int64)
    assert (pack(full, full)[:, 0] != PAD).mean() > 0.85


def _on_gpu(config=TOY, **settings):
    torch.manual_seed(0)
    model = Transformer(config).cuda()
    recipe = Recipe(**{"batch_tokens": 600} | settings)
    return model, gradients.Gradients(model, recipe, Team(torch.device("cuda")), print)


@needs_gpu
@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize(("precision", "bound"), [("float32", 1e-4), ("bfloat16", 0.1)])
@pytest.mark.parametrize("compiled", [False, True])
def test_every_gpu_path_has_the_plain_gradient(compiled, precision, bound, recorded):
    model, fast = _on_gpu(precision=precision, compile=compiled, cuda_graphs=recorded)
    for seed, shape in enumerate([(60, 9), (90, 21), (60, 9), (60, 9)]):
        batch = _batch(*shape, seed)
        found, expected = _flat(fast.compute(batch), model), _plain(model, batch)
        assert (found - expected)[1:].norm() < bound * expected[1:].norm()
        assert abs(found[0] - expected[0]) < bound / 10 * expected[0]
        with torch.no_grad():
            model.embedding.table.mul_(1.5)


@needs_gpu
def test_recorded_dropout_follows_the_seed_and_the_rate():
    model, fast = _on_gpu(
        replace(TOY, dropout=0.3), cuda_graphs=True, dropout_ramp_epochs=5, precision="float32"
    )
    batch = _batch(60, 9)

    def loss(seed):
        torch.manual_seed(seed)
        return float(fast.compute(batch))

    assert loss(1) == loss(1) != loss(2)
    fast.set_dropout(0.0)
    assert loss(1) == loss(2) == pytest.approx(float(_plain(model.eval(), batch)[0]))


@needs_gpu
@pytest.mark.parametrize("recorded", [False, True])
def test_a_step_never_waits_for_the_gpu(recorded):
    (_, fast), batch = _on_gpu(cuda_graphs=recorded), _batch(60, 9)
    first = fast.compute(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = fast.compute(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert first == second


@needs_gpu
@pytest.mark.parametrize("recorded", [False, True])
def test_a_gpu_that_runs_out_of_memory_takes_the_batch_in_pieces(recorded):
    model, fast = _on_gpu(
        replace(TOY, d_ff=8192), batch_tokens=60_000, cuda_graphs=recorded, precision="float32"
    )
    batch = _batch(2000, 30)
    whole = _on_gpu(model.config, precision="float32")[1].compute(batch)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.5e9 / torch.cuda.mem_get_info()[1])
    try:
        loss = fast.compute(batch)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert fast.piece_tokens < 60_000
    assert float(loss) == pytest.approx(float(whole), rel=1e-5)
