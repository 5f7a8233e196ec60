"""Tests apart from the suite, which compare a changed `specimens/paper.py` with the original."""

import torch

from plants import PAPER

WIDTH, HEADS, HIDDEN, VOCABULARY, LIMIT = 64, 4, 256, 100, 128
ARGUMENTS = {
    "Dropout": (0.3,),
    "MultiHeadAttention": (WIDTH, HEADS),
    "LayerNorm": (WIDTH,),
    "FeedForward": (WIDTH, HIDDEN),
    "Embedding": (VOCABULARY, WIDTH),
    "PositionalEncoding": (WIDTH, LIMIT),
    "EncoderLayer": (WIDTH, HEADS, HIDDEN, 0.3),
    "DecoderLayer": (WIDTH, HEADS, HIDDEN, 0.3),
    "Transformer": (VOCABULARY, WIDTH, HEADS, HIDDEN, 2, 0.3, LIMIT),
}


def _inputs(name, dtype, hard):
    """Ordinary inputs are of unit size, under a causal mask, with a little padding."""
    batch, length, source = (3, 7, 5) if hard else (2, 8, 8)
    x, memory = (torch.randn(batch, n, WIDTH, dtype=dtype) for n in (length, source))
    ids, other = (torch.randint(1, VOCABULARY, (batch, n)) for n in (length, source))
    ids[0, -2:] = other[0, -2:] = 0
    past = torch.ones(batch, length, length, dtype=torch.bool).tril()
    past[-1, -1] &= not hard
    q, k, v = torch.randn(3, batch, HEADS, length, 16, dtype=dtype) * (6 if hard else 1)
    logits = torch.randn(batch, length, VOCABULARY, dtype=dtype)
    attending = [(q, k, v, past[:, None]), (q, k, v)]
    return {
        "softmax": [(x,), (x * 100,)][: 1 + hard],
        "attention": attending,
        "causal_mask": [(length,)],
        "MultiHeadAttention": [(x, x, x, past), (x, memory, memory)],
        "LayerNorm": [(x,), (x / 1000,)][: 1 + hard],
        "Embedding": [(ids,)],
        "EncoderLayer": [(x, past)],
        "DecoderLayer": [(x, memory, past, (other != 0)[:, None])],
        "Transformer": [(other, ids)],
        "label_smoothed_loss": [(logits, ids, 0.1, 0)],
        "noam_rate": [(step, 512, 4000) for step in (1, 1000, 10_000)],
    }.get(name, [(x,)])


def _outputs(text, name, dtype, hard):
    names = {}
    exec(text, names)
    torch.manual_seed(0)
    code = names[name](*ARGUMENTS[name]).to(dtype).eval() if name in ARGUMENTS else names[name]
    for place, parameter in enumerate(code.parameters() if hard and name in ARGUMENTS else ()):
        torch.manual_seed(place)
        parameter.data = torch.randn_like(parameter) / 4
    outputs = []
    for training in (False, True)[: 1 + hard]:
        torch.manual_seed(0)
        run = code.train(training) if name in ARGUMENTS else code
        outputs += [run(*arguments) for arguments in _inputs(name, dtype, hard)]
    return [torch.as_tensor(output, dtype=torch.float64) for output in outputs]


def differs(text, name, dtype=torch.float32, *, hard=False):
    """By `allclose`, at 1e-4 in float32 and 2e-2 in bfloat16. Raising counts as differing.

    `hard` asks whether it changes behaviour at all: it also tries training mode, random gains,
    unequal lengths and extreme inputs, at 1e-5.
    """
    tolerance = 1e-5 if hard else 1e-4 if dtype == torch.float32 else 2e-2
    atol = 0 if name == "noam_rate" else tolerance
    expected = _outputs(PAPER, name, dtype, hard)
    try:
        pairs = zip(_outputs(text, name, dtype, hard), expected, strict=True)
        return not all(a.shape == b.shape and a.allclose(b, tolerance, atol) for a, b in pairs)
    except Exception:
        return True
