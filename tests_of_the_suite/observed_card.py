"""The report card of observation: planted faults, and every text architecture of Transformers."""

import warnings
from collections import Counter, defaultdict

from observed_plants import MODELS, PLANTS, build, is_named, renamed
from small_transformers import KINDS
from small_transformers import build as build_small
from transformer_conformance import verify
from transformer_spec.adapter import Adapter, WholeModel


def plants():
    clean = [verify(model, example=example).exit_code for model, example in map(build, MODELS)]
    print(f"clean models that exit 0: {clean.count(0)} of {len(clean)}")
    counts = Counter()
    for plant in PLANTS:
        model, example = build(plant.model, plant)
        report = verify(model, example=example)
        model, example = build(plant.model, plant, renamed)
        counts["exit 1"] += report.exit_code == 1
        counts["named at the right layer"] += is_named(plant, report)
        counts["the same verdict when renamed"] += (
            verify(model, example=example).verdict == report.verdict
        )
        if not is_named(plant, report):
            print(f"not named: {plant.fault}, by {plant.new!r}")
    for what, count in counts.items():
        print(f"planted faults, {what}: {count} of {len(PLANTS)}")


def architectures():
    names = defaultdict(list)
    for kind, (_, classes) in KINDS.items():
        for name in classes:
            for row in _rows(kind, name):
                names[row].append(name if kind == "decoder" else f"{name} ({kind})")
    for row, members in sorted(names.items()):
        print(f"{row}: {len(members)}" + ("" if len(members) > 60 else f": {', '.join(members)}"))


def _rows(kind, name):
    try:
        model, example = build_small(kind, name)
    except Exception:
        yield "does not build small"
        return
    report = verify(model, example=example)
    (judged,) = report.components
    yield from (f"built, {kind}", f"verdict {judged.verdict}")
    yield from {f"{x.verdict} {x.requirement}" for x in judged.findings}
    if judged.verdict == "differs":
        published = Adapter("torch")
        published.models["checkpoint"] = WholeModel(model, example, is_published=True)
        if verify(published).verdict == "differs":
            yield "verdict differs, even as under hf:"
    if any(check.requirement == "GEN-5" and check.cases for check in judged.checks):
        yield "laws ran"
    if any("attention" in type(module).__name__.lower() for module in model.modules()):
        is_whole = not judged.reason and not any("laws" in x.reason for x in report.unjudged)
        yield f"with attention, {'every part that ran compared' if is_whole else 'a part lacking'}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    plants()
    architectures()
