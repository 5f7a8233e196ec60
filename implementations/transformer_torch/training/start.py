"""Preparing a new run folder, or checking that an old one is this run's."""

import itertools
import time
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path

from transformer_spec import InputError
from transformer_torch import capacity, pairing, storage
from transformer_torch.pairing import Files
from transformer_torch.recipe import BUDGET, Request, peak_rate
from transformer_torch.run_folder import RunFolder, Settings
from transformer_torch.text import read_pairs
from transformer_torch.training.corpus import Corpus, survey
from transformer_torch.training.display import Display
from transformer_torch.training.gradients import CPU_PIECE
from transformer_torch.training.loop import Trainer
from transformer_torch.training.team import Team
from transformer_torch.vocabulary import Vocabulary

_VOCABULARY_PAIRS = 1_000_000
"""The vocabulary is learned from an even sample of at most this many."""


def train(train_files: Files, valid_files: Files, out: Path, request: Request, team: Team) -> None:
    """Start the run in `out`, or continue it. Input that is unusable leaves nothing behind."""
    started, display, run = time.monotonic(), Display(quiet=not team.leads), RunFolder(out)
    with run.owned() if team.leads else nullcontext():
        if team.leads:
            _prepare(run, {"train": train_files, "valid": valid_files}, request, team, display)
        team.largest(0)
        Trainer(run, valid_files, team, display, started).fit()


def _prepare(
    run: RunFolder, files: dict[str, Files], request: Request, team: Team, display: Display
) -> None:
    resumed, (config, recipe, given) = run.config.exists(), request
    settings = Settings(config, recipe, config.vocab_size)
    at_once = min(recipe.batch_tokens, CPU_PIECE) if team.device.type == "cpu" else 0
    # The text may yield far fewer pieces than were asked for.
    capacity.require_room_to_train(replace(config, vocab_size=1), at_once)
    texts = {}
    texts["valid"], valid = survey(files["valid"], pairing.SAMPLE_PAIRS, settings.longest)
    size = 0 if resumed else _VOCABULARY_PAIRS
    texts["train"], sample = survey(files["train"], size, settings.longest)
    settings = replace(settings, texts=texts)
    if resumed:
        settings = _continued(run, settings, given, display)
        vocabulary = run.vocabulary(settings)
    else:
        pairing.require_two_sides(files["train"], sample)
        pairing.require_two_sides(files["valid"], valid)
        pairing.require_same_direction(files["train"], sample, files["valid"], valid)
        vocabulary = Vocabulary.learn(itertools.chain.from_iterable(sample), config.vocab_size)
        if len(vocabulary) < config.vocab_size:
            display.say(f"the text yields {len(vocabulary):,} pieces, not {config.vocab_size:,}")
        settings = replace(settings, model=replace(config, vocab_size=len(vocabulary)))
        capacity.require_room_to_train(settings.model, at_once)
        storage.write(run.tokenizer, [vocabulary.serialised])
    del sample

    for name, (source, target) in files.items():
        if resumed and Corpus.is_whole(run.corpus / name):
            continue
        Corpus.write(run.corpus / name, read_pairs(source, target), vocabulary, settings.longest)
        corpus = Corpus(run.corpus / name, settings.longest)
        summary = (
            f"{source}, {target}: {len(corpus):,} usable pairs; left out {corpus.empty:,} with "
            f"an empty side and {corpus.too_long:,} over {settings.longest} tokens"
        )
        if not len(corpus):
            raise InputError(summary)
        display.say(summary)
    record = run.measure_lines(settings, vocabulary).to_json()
    if not run.lines.exists() or run.lines.read_bytes() != record:
        storage.write(run.lines, [record])
    run.save_settings(replace(settings, tokenizer_sha256=vocabulary.sha256))


def _continued(
    run: RunFolder, asked: Settings, given: frozenset[str], display: Display
) -> Settings:
    """The stored settings with the new budget, if nothing else that the user chose differs.

    A run that diverged also takes a lower rate.
    """
    stored = run.settings()
    if not stored.texts or not asked.texts:
        raise InputError(
            f"{run.path} has format version 1, which can translate but cannot be continued; "
            "choose another --out"
        )
    budget = {name: getattr(asked.recipe, name) for name in BUDGET} if given & BUDGET else {}
    recipe = replace(stored.recipe, **budget)
    rate = asked.recipe.peak_rate if "peak_rate" in given else None
    if rate and run.diverged.exists() and rate < peak_rate(recipe, stored.model.d_model):
        recipe = replace(recipe, peak_rate=rate)
    old = asdict(stored.model) | asdict(recipe) | {"vocab_size": stored.requested_vocab_size}
    new = asdict(asked.model) | asdict(asked.recipe)
    differing = [name for name in old if old[name] != new[name]]
    # A preset's recipe may have changed since, and a budget brings the linear schedule with it.
    kept = [name for name in differing if name in asdict(recipe).keys() - given]
    changes = [f"{name} is {old[name]}, not {new[name]}" for name in differing if name not in kept]
    changes += [
        f"its --{name} text is another"
        for name, digest in asked.texts.items()
        if digest != stored.texts.get(name)
    ]
    if changes:
        raise InputError(
            f"{run.path} holds a different run: {'; '.join(changes)}. "
            "Repeat its command to continue it, or choose another --out"
        )
    if kept:
        display.say(f"the run keeps its {', '.join(f'{name} = {old[name]}' for name in kept)}")
    return replace(stored, recipe=recipe)
