"""The suite's own report card. Run `make report-card`, or name some of the parts below."""

import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

import ordinary
import zoo
from mutants import mutants
from plants import PLANTS, SPECIMENS, TODAYS_PLANTS
from test_lone_parts import CORRECT as LONE_PARTS
from test_lone_parts import IN_NUMPY
from transformer_conformance import verify
from transformer_conformance.records.settings import Settings
from transformer_conformance.running.runner import Run

SEEDS = range(20)
ONLY_IN_FLOAT16 = ("mask-fill-overflows", "eps-vanishes")
CORRECT = [
    *(
        f"attention_styles.py:{name}"
        for name in ("fused_attention", "tiled_attention", "Exp2Attention")
    ),
    *(
        f"attention_styles.py:{name}Attention"
        for name in ("EinsumMultiHead", "PerHead", "SequenceFirst", "Convolutional", "Interleaved")
    ),
    *(f"numpy_styles.py:{name}" for name in ("multi_head_attention", "EncoderBlock")),
    *(f"paper.py:{name}" for name in ("LayerNorm", "PositionalEncoding", "label_smoothed_loss")),
    "model_styles.py:GPT",
    *(f"modern.py:{name}" for name in ("flash_attention", "RMSNorm", "SwiGLU", "Llama")),
    *(
        f"recurrent.py:{name}"
        for name in ("LSTMCell", "Encoder", "BahdanauAttention", "Attn", "LuongLocalAttention")
    ),
]
TODAYS_CORRECT = [
    *(f"lone_parts.py:{name}" for name in LONE_PARTS),
    *("rotary_attention", "relative_bias", "latent_attention", "balancing_loss", "sampler"),
]
"""A name with no file is a component of `zoo`."""


def planted(job):
    fault, dtype = job
    plant = PLANTS[fault]
    with tempfile.TemporaryDirectory() as folder:
        target, options = plant.target(Path(folder))
        report = verify(target, dtypes=[dtype] if dtype == "bfloat16" else [], **options)
    findings = [finding for component in report.components for finding in component.findings]
    named = any(finding.cause and fault in finding.cause.faults for finding in findings)
    by_allclose = None
    if not plant.in_zoo and plant.file == "paper.py":
        by_allclose = ordinary.differs(plant.text(), plant.name, getattr(torch, dtype))
    return bool(findings), named, by_allclose


def faults(pool, plants):
    for dtype in ("float32", "bfloat16"):
        names = [name for name in plants if dtype == "float32" or name not in ONLY_IN_FLOAT16]
        results = dict(
            zip(names, pool.map(planted, [(name, dtype) for name in names]), strict=True)
        )
        for column, label in enumerate(("caught", "named", "caught by allclose")):
            tried = {name: r[column] for name, r in results.items() if r[column] is not None}
            missed = [name for name, found in tried.items() if not found]
            print(
                f"{dtype}: {label}: {len(tried) - len(missed)} of {len(tried)}; not "
                f"{', '.join(missed) or 'none'}"
            )


def mutated(mutant):
    name, _, text = mutant
    if not ordinary.differs(text, name, hard=True):
        return "equivalent", False
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.py")).write_text(text)
        # What is a convention in one definition alone may be a fault beside the others.
        for target in (f"{path}:{name}", path):
            run = Run(target, Settings(dtypes=["float32"]))
            findings = (e.result(*job).finding for e in run.examinations for job in e.jobs())
            fails = any(finding and finding.verdict == "fails" for finding in findings)
            verdict = "fails" if fails else run.report().verdict
            if verdict != "conforms":
                break
    return verdict, ordinary.differs(text, name)


def mutation(pool):
    every = list(mutants())
    results = list(pool.map(mutated, every))
    print(f"{len(every)} mutants: {dict(Counter(verdict for verdict, _ in results))}")
    print(f"caught by allclose: {sum(caught for _, caught in results)}")
    for (name, how, _), (verdict, _) in zip(every, results, strict=True):
        if verdict not in ("fails", "equivalent"):
            print(f"  {verdict}: {name}, {how}")


def correct(job):
    name, seed = job
    in_numpy = "numpy" in name or name.endswith(IN_NUMPY)
    dtypes = ["float32", "float64"] + ["bfloat16", "float16"] * (not in_numpy)
    target, components = (f"{SPECIMENS / name}", []) if ":" in name else (zoo.build(), [name])
    (report,) = verify(target, seed=seed, dtypes=dtypes, components=components).components
    notes = {f"{f.verdict} {f.requirement} in {f.dtype}" for f in report.findings}
    return report.verdict, notes, sum(check.cases for check in report.checks)


def alarms(pool, names, seeds):
    jobs = [(name, seed) for name in names for seed in seeds]
    results = dict(zip(jobs, pool.map(correct, jobs), strict=True))
    alarming = ("fails", "differs", "unverified")
    false = [job for job, (verdict, *_) in results.items() if verdict in alarming]
    cases = sum(count for *_, count in results.values())
    print(f"false alarms: {len(false)} in {len(jobs)} runs of {cases:,} cases {false or ''}")
    for name in names:
        notes = Counter(note for seed in seeds for note in results[name, seed][1])
        print(f"  {name}: {dict(notes) or 'no findings'}")


PARTS = {
    "faults": partial(faults, plants=[name for name in PLANTS if name not in TODAYS_PLANTS]),
    "todays-faults": partial(faults, plants=TODAYS_PLANTS),
    "mutants": mutation,
    "alarms": partial(alarms, names=CORRECT, seeds=SEEDS),
    "todays-alarms": partial(alarms, names=TODAYS_CORRECT, seeds=SEEDS[:2]),
}

if __name__ == "__main__":
    with ProcessPoolExecutor() as workers:
        for part in sys.argv[1:] or PARTS:
            PARTS[part](workers)
            sys.stdout.flush()
