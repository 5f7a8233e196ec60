import json
import os

import numpy as np
import pytest
import torch
from torch.nn import functional

from transformer_spec import PAD, Config, InputError
from transformer_spec.config import TABLE_3
from transformer_torch import storage
from transformer_torch.loss import CrossEntropy, projected_loss
from transformer_torch.model import Transformer
from transformer_torch.recipe import Recipe, resolve
from transformer_torch.scoring import Scorer
from transformer_torch.training.corpus import Batch, Corpus, survey
from transformer_torch.training.gradients import Gradients, compile_parts
from transformer_torch.training.optimisation import learning_rate
from transformer_torch.training.team import Team
from transformer_torch.vocabulary import Vocabulary

TOY = Config(layers=1, d_model=8, d_ff=16, heads=2, d_k=4, d_v=4, vocab_size=20, dropout=0.0)


def test_batches_hold_every_usable_pair_once_and_respect_the_limit(tmp_path):
    rng = np.random.default_rng(0)
    pairs = [tuple(f"{n % 10} " * rng.integers(0, 30) for _ in "st") for n in range(500)]
    vocabulary = Vocabulary.learn(["0 1 2 3 4 5 6 7 8 9"], 100)
    Corpus.write(tmp_path, pairs, vocabulary)
    corpus = Corpus(tmp_path, longest=25)
    batches = [corpus.batch(members) for members in corpus.plan(100, rng)]
    seen = [
        [[t for t in row if t != PAD] for row in rows]
        for batch in batches
        for rows in zip(batch.source.tolist(), batch.target.tolist(), strict=True)
    ]
    usable = [p for p in map(vocabulary.encode, pairs) if all(1 < len(side) <= 25 for side in p)]
    assert sorted(seen) == sorted(usable)
    assert len(usable) + corpus.empty + corpus.too_long == 500
    assert all(max(b.source.size, b.target.size) <= 100 for b in batches)
    assert corpus.worst(100).target.shape == (4, 25)


def test_the_vocabulary_is_learned_from_the_whole_length_of_a_long_file(tmp_path):
    (path := tmp_path / "numbers").write_text("\n".join(map(str, range(10_000))))
    sample = [int(source) for source, _ in survey((path, path), 400, 256)[1]]
    assert len(set(sample)) == 400
    assert np.histogram(sample, 4, (0, 10_000))[0].min() > 70


def _gradients(model, said):
    return Gradients(model, Recipe(precision="float32"), Team(torch.device("cpu")), said.append)


@pytest.fixture
def batch():
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 7, (2, 13, 1))
    return Batch(*np.where(np.arange(6) < lengths, rng.integers(4, 20, (2, 13, 6)), PAD))


def test_running_out_of_memory_splits_the_batch_and_drops_nothing(batch):
    model, said, calls = Transformer(TOY).double(), [], []
    whole = model.loss(torch.from_numpy(batch.source), torch.from_numpy(batch.target), 0.1)
    expected = torch.autograd.grad(whole, list(model.parameters()))

    def run_out(gradient):
        # At first for any large piece, and once more when some gradients have been added.
        calls.append(len(gradient))
        if len(gradient) > 4 or len(calls) == 4:
            raise torch.OutOfMemoryError

    model.encoder[0].register_forward_hook(
        lambda *passed: passed[2].register_hook(run_out) and None
    )
    loss = _gradients(model, said).compute(batch)
    assert len(said) == 3
    torch.testing.assert_close(loss, whole.float())
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected))


def test_a_pair_that_never_fits_is_an_error(batch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    model = Transformer(TOY)
    model.embedding.register_forward_hook(run_out)
    with pytest.raises(InputError, match="one pair of 6 tokens does not fit"):
        _gradients(model, []).compute(batch)


def test_off_the_cpu_a_step_reads_no_value_back(batch):
    """Meta tensors take the branches of a GPU, and have no values to read."""
    model = Transformer(resolve("tiny")[0]).to("meta")
    source, target = (torch.from_numpy(x).to("meta") for x in (batch.source, batch.target))
    model.loss(source, target, 0.1).backward()
    assert all(p.grad.shape == p.shape for p in model.parameters())


# Dynamo raises and hides this warning itself.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_the_compiled_parts_are_whole_graphs_with_the_same_gradients(batch, monkeypatch):
    model, graphs, compile = Transformer(TOY), [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    loss = _gradients(model, []).compute(batch)
    expected = loss, [p.grad for p in model.parameters()]
    monkeypatch.setattr(
        torch, "compile", lambda f, **o: compile(f, **o, backend=backend, fullgraph=True)
    )
    compile_parts(model)
    loss = _gradients(model, []).compute(batch)
    torch.testing.assert_close((loss, [p.grad for p in model.parameters()]), expected)
    assert len(graphs) >= 3


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    storage.save_tensors(path := tmp_path / "w", {"w": torch.ones(3)}, "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space") as raised:
        storage.save_tensors(path, {"w": torch.zeros(3)}, "new")
    assert raised.value.filename == str(path)
    assert (list(tmp_path.iterdir()), storage.load_tensors(path)[1]) == ([path], "old")


@pytest.mark.parametrize("row", TABLE_3)
def test_a_settings_file_can_state_every_row_of_table_3(row, tmp_path):
    own = vars(row.config).keys() - row.config.inapplicable().keys()
    lines = [f"{name} = {json.dumps(getattr(row.config, name))}" for name in own]
    (path := tmp_path / "row.toml").write_text("\n".join(["[model]", *lines]))
    assert resolve("base", path)[0] == row.config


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
        for loss in (projected_loss(states, table, target, 0.1, CrossEntropy()), plain)
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("steps", [40, 100_000])
def test_a_budget_of_any_size_reaches_the_peak_and_comes_down(steps):
    config, recipe, _ = resolve("base", max_steps=steps)
    rates = [learning_rate(recipe, config.d_model, s + 1, s / steps) for s in range(steps)]
    assert max(rates) == pytest.approx(6.988e-4, rel=1e-3)
    assert min(rates) > 0
    assert rates[-1] < max(rates) / 25


def test_without_a_budget_base_keeps_the_papers_recipe():
    recipe = resolve("base")[1]
    assert (recipe.schedule, recipe.warmup, recipe.max_steps) == ("paper", 4000, 100_000)


@pytest.mark.parametrize("line", ["a <unk> dog", "é" + " long" * 900, "x=1, y --z"])
def test_no_character_of_the_text_is_unknown(line):
    vocabulary = Vocabulary.learn([line, "a short one", "\0 ▅ ▁"], 100)
    assert vocabulary.decode(vocabulary.encode([line])[0]) == line


def test_text_without_spaces_is_scored_by_its_characters():
    hypotheses, references = ["私は黒い猫が好きです。"], [["私は白い猫が好きです。"]]
    assert Scorer()(hypotheses, references).bleu == pytest.approx(74.19, abs=0.01)
    assert "tok:13a" in Scorer()(["a cat ."], [["the cat ."]]).signature


def test_the_width_of_a_head_follows_the_model_unless_it_is_given():
    assert resolve("small", heads=8).config.d_k == 32
    config = resolve("small", d_model=64, d_k=5).config
    assert (config.d_k, config.d_v) == (5, 16)


def test_the_vocabulary_keeps_characters_and_unifies_spaces_and_accents():
    text = "猫，犬！ 3 m² … grün"
    vocabulary = Vocabulary.learn([text], 100)
    clean, saved = vocabulary.encode([text, " 猫，犬！\t3\xa0m²  …\x85gru\u0308n"])
    assert clean == saved
    assert vocabulary.decode(clean) == text
