"""What is measured. The first cases of each table were used for tuning, and the others were not."""

from dataclasses import dataclass

CORPORA = {
    "multi30k": (
        ("multi30k/train.en.gz", "multi30k/train.de.gz"),
        ("multi30k/val.en.gz", "multi30k/val.de.gz"),
    ),
    "few": (("multi30k/val.en.gz", "multi30k/val.de.gz"),) * 2,
    "tanaka": (("tanaka/train.ja", "tanaka/train.en"), ("tanaka/dev.ja", "tanaka/dev.en")),
    "news": (
        ("wmt/newstest2013.en", "wmt/newstest2013.de"),
        ("wmt/newstest2009.en", "wmt/newstest2009.de"),
    ),
}
"""The training and validation files of each, within the data folder."""


@dataclass(frozen=True)
class Training:
    preset: str
    steps: int
    corpus: str = "multi30k"
    vocab_size: int = 8000
    batch_tokens: int = 4096
    warm_steps: int = 2
    """The rate is taken over the updates after these."""
    peers: tuple[str, ...] = ("careful", "tuned")
    architecture: str = "transformer"


@dataclass(frozen=True)
class Model:
    preset: str
    steps: int
    """With none, the weights are random and every translation runs to its limit."""
    corpus: str = "multi30k"
    vocab_size: int = 8000
    architecture: str = "transformer"


@dataclass(frozen=True)
class Decoding:
    model: Model
    sentences: int
    beam: int = 4
    batch: int = 32
    """With 1, each sentence is a call of its own."""
    corpus: str = "multi30k"
    entrants: tuple[str, ...] = ("tspec", "huggingface", "ctranslate2")


SMALL, BASE = Model("small", 700), Model("base", 0)
_EVERY = (
    "tspec",
    "Translator",
    "tspec stop-early",
    "huggingface",
    "ctranslate2",
    "tspec int8",
    "ctranslate2 int8",
)

ON_CPU: dict[str, Training | Decoding] = {
    "train-small": Training("small", 7, peers=("careful", "tuned", "eole")),
    "train-base": Training("base", 3, warm_steps=1),
    "beam-small": Decoding(SMALL, 1014, entrants=_EVERY),
    "beam-base": Decoding(BASE, 64, entrants=("tspec", *_EVERY[3:])),
    "greedy-small": Decoding(SMALL, 1014, beam=1),
    "greedy-base": Decoding(BASE, 64, beam=1),
    "single-small": Decoding(SMALL, 100, batch=1),
    "single-base": Decoding(BASE, 4, batch=1),
    "train-tanaka": Training("small", 5, "tanaka", peers=("careful",)),
    "train-news": Training("small", 5, "news", peers=("careful",)),
    "train-32000": Training("small", 4, vocab_size=32_000, peers=("careful",)),
    "beam-tanaka": Decoding(Model("small", 1200, "tanaka"), 500, corpus="tanaka"),
    "beam-news": Decoding(SMALL, 128, corpus="news"),
    "beam-32000": Decoding(Model("small", 0, vocab_size=32_000), 64),
    "beam-tenfold": Decoding(SMALL, 10_140, entrants=("tspec",)),
}
for _name in ("bahdanau", "luong"):
    ON_CPU[f"train-{_name}"] = Training("small", 8, "tanaka", architecture=_name)
    ON_CPU[f"beam-{_name}"] = Decoding(
        Model("small", 600, "tanaka", 4000, _name),
        1500,
        corpus="tanaka",
        entrants=("tspec", "careful"),
    )
ON_GPU: dict[str, Training | Decoding] = {
    f"train-{preset}": Training(preset, 100, "multi30k", 37_000, 25_000, 60, ("careful",))
    for preset in ("base", "big")
}
REHEARSAL: dict[str, Training | Decoding] = {
    "train-tiny": Training("tiny", 2, "few", 500, 256, 1, peers=("careful",)),
    "beam-tiny": Decoding(Model("tiny", 0, "few", 500), 2, entrants=("tspec", "ctranslate2")),
}
