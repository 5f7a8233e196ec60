"""`diff` on live instances of classes that have to be bound."""

from pathlib import Path

import pytest
import torch

from plants import SPECIMENS

POST_NORM = "paper.py", "Transformer(50, 24, 3, 40, 3, 0.1, 64)"
PRE_NORM = (
    "model_styles.py",
    "GPT(GPTConfig(block_size=64, vocab_size=50, n_layer=3, n_head=3, n_embd=24))",
)
HALVED = "part.register_forward_hook(lambda _, __, y: y / 2)"


@pytest.mark.parametrize(
    ("file", "built", "part", "stage"),
    [
        (*POST_NORM, "model.decoder[1].look_across", "decoder.1.cross_attention"),
        (*PRE_NORM, "model.blocks[1].mlp", "decoder.1.feed_forward"),
    ],
)
def test_one_changed_sublayer_is_named(tspec, file, built, part, stage):
    torch.manual_seed(0)
    text = f"{(SPECIMENS / file).read_text()}\nmodel = {built}\npart = {part}\n"
    Path("port.py").write_text(text)
    status, out, err = tspec("diff", "port.py:model")
    assert (status, "these stages are within" in out) == (0, True), out + err
    Path("spoiled.py").write_text(text + HALVED)
    status, out, _ = tspec("diff", "spoiled.py:model")
    assert (status, out.count("DIVERGES"), f"budget: {stage}," in out) == (1, 1, True), out
