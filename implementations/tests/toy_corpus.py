"""A made-up language pair: number words, English to German, in reverse order."""

import random

ENGLISH = ["one", "two", "three", "four", "five", "six"]
GERMAN = ["eins", "zwei", "drei", "vier", "fünf", "sechs"]
ENOUGH = 20_000
"""Pairs that hold nearly every sentence. On fewer, a model gets some unseen ones wrong."""

SETTINGS = """
[model]
layers = 1
d_model = 32
d_ff = 64
heads = 4
d_k = 8
d_v = 8
dropout = 0.0
max_length = 128

[recipe]
batch_tokens = 400
peak_rate = 0.01
"""


def pairs(count, seed):
    rng = random.Random(seed)
    sentences = [rng.choices(range(6), k=rng.randint(1, 4)) for _ in range(count)]
    sources = [" ".join(ENGLISH[n] for n in sentence) for sentence in sentences]
    return sources, [" ".join(GERMAN[n] for n in reversed(sentence)) for sentence in sentences]


def write(folder, size=1500):
    """Returns the arguments of `tspec train` that name the files."""
    (folder / "settings.toml").write_text(SETTINGS)
    arguments = ["--config", folder / "settings.toml"]
    for seed, (name, count) in enumerate({"train": size, "valid": 40}.items()):
        arguments.append(f"--{name}")
        for language, lines in zip(("en", "de"), pairs(count, seed), strict=True):
            arguments.append(folder / f"{name}.{language}")
            arguments[-1].write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return arguments
