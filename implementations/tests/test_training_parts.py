import numpy as np
import pytest
import torch
from torch.nn import functional

from transformer_spec import END, PAD
from transformer_torch.batching import Corpus
from transformer_torch.loss import projected_loss
from transformer_torch.optimisation import learning_rate
from transformer_torch.recipe import resolve
from transformer_torch.vocabulary import Vocabulary


def test_batches_hold_every_usable_pair_once_and_respect_the_limit():
    rng = np.random.default_rng(0)
    sides = [[[n + 4] * rng.integers(0, 30) + [END] for n in range(500)] for _ in range(2)]
    corpus = Corpus(*sides, longest=25)
    batches = list(corpus.batches(100, rng))
    seen = [
        tuple([t for t in row if t != PAD] for row in rows)
        for batch in batches
        for rows in zip(batch.source.tolist(), batch.target.tolist(), strict=True)
    ]
    usable = [pair for pair in zip(*sides, strict=True) if all(1 < len(s) <= 25 for s in pair)]
    assert sorted(seen) == sorted(usable)
    assert len(usable) + corpus.empty + corpus.too_long == 500
    assert all(max(b.source.numel(), b.target.numel()) <= 100 for b in batches)
    assert all(b.target_tokens == (b.target != PAD).sum() for b in batches)


def test_the_loss_is_the_same_across_its_chunks():
    torch.manual_seed(0)
    states, table = (
        torch.randn(*s, dtype=torch.float64, requires_grad=True) for s in ((1300, 4), (9, 4))
    )
    target = torch.randint(9, (1300,))
    plain = functional.cross_entropy(
        states @ table.T, target, ignore_index=PAD, label_smoothing=0.1
    )
    results = [
        (loss, *torch.autograd.grad(3 * loss, [states, table]))
        for loss in (projected_loss(states, table, target, 0.1), plain)
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("steps", [40, 100_000])
def test_a_budget_of_any_size_reaches_the_peak_and_comes_down(steps):
    config, recipe = resolve("base", max_steps=steps)
    rates = [learning_rate(recipe, config.d_model, s + 1, s / steps) for s in range(steps)]
    assert max(rates) == pytest.approx(6.988e-4, rel=1e-3)
    assert min(rates) > 0
    assert rates[-1] < max(rates) / 25


def test_without_a_budget_base_keeps_the_papers_recipe():
    recipe = resolve("base")[1]
    assert (recipe.schedule, recipe.warmup, recipe.max_steps) == ("paper", 4000, 100_000)


def test_the_vocabulary_keeps_characters_and_unifies_spaces_and_accents():
    text = "猫，犬！ 3 m² … grün"
    vocabulary = Vocabulary.learn([text], 100)
    clean, saved = vocabulary.encode([text, " 猫，犬！\t3\xa0m²  …\x85gru\u0308n"])
    assert clean == saved
    assert vocabulary.decode(clean) == text
