"""All that needs a GPU, within ten minutes, on packages that are already installed.

It needs no network and installs nothing. `--device cpu` rehearses it at a tiny size.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 580

Stage = tuple[int, dict[str, list[object]]]
"""The most seconds that it may take, and the Python command lines that run side by side in it."""


def stages(data: Path, out: Path, scratch: Path, device: str) -> Iterator[Stage]:
    gpu, tspec = device == "cuda", ["-m", "transformer_spec"]
    train, valid = (
        [data / "multi30k" / f"{part}.{language}.gz" for language in ("en", "de")]
        for part in ("train" if gpu else "val", "val")
    )
    verify = [*tspec, "verify", "--device", device] + ["--component", "softmax"] * (not gpu)
    size = (
        ["--max-minutes", 1] if gpu else ["--max-steps", 2, "--preset", "tiny", "--vocab-size", 200]
    )
    run, on = scratch / "run", ["--device", device]
    dtypes = ("float32", "float64", "bfloat16", "float16")[: 4 if gpu else 1]
    first: dict[str, list[object]] = {
        f"verify-{d}": [*verify, "--dtype", d, "--json", out / f"verify-{d}.json"] for d in dtypes
    }
    first["train"] = [*tspec, "train", "--train", *train, "--valid", *valid, "--out", run]
    first["train"] += [*size, *on]
    if gpu:
        first["verify-packed"] = [*verify, "bundled.packed"]
        first["tests"] = ["-m", "pytest", ROOT / "implementations/tests/test_gpu_training.py"]
    yield 150, first
    yield 40, {"translate": [*tspec, "translate", run, *on]}
    if gpu:
        yield 40, {"evaluate": [*tspec, "evaluate", run, "--test", *valid, *on]}
    benchmark = ["-m", "benchmarks", "--data", data, "--work", scratch, "--rounds", 1]
    benchmark += ["--table", "cuda" if gpu else "rehearsal"]
    for case in ("train-base", "train-big") if gpu else ("train-tiny",):
        yield 200, {case: [*benchmark, case]}


def environment(scratch: Path) -> dict[str, str]:
    """The clone as if it were installed: its packages on the path, and its entry points."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    project = settings["project"]
    (info := scratch / f"transformer_spec-{project['version']}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    (info / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in points.items())
            for group, points in project["entry-points"].items()
        )
    )
    packages = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    path = [
        scratch,
        *((ROOT / package).parent for package in packages),
        os.environ.get("PYTHONPATH"),
    ]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(str(p) for p in path if p),
        "PYTHONUNBUFFERED": "1",
    }


def run_stage(
    stage: Stage, out: Path, variables: dict[str, str], deadline: float
) -> Iterator[tuple[str, str]]:
    """Each command's name and outcome. Its output is in a file of that name."""
    end, processes = min(deadline, time.monotonic() + stage[0]), {}
    for name, arguments in stage[1].items():
        with (out / f"{name}.txt").open("w") as log, tempfile.TemporaryFile() as given:
            given.write(b"A dog runs on the beach.\n\nTwo men are talking.\n")
            given.seek(0)
            processes[name] = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=variables,
                stdin=given,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
    try:
        for name, process in processes.items():
            try:
                status = process.wait(max(0, end - time.monotonic()))
                yield name, f"exit status {status}" if status else "ok"
            except subprocess.TimeoutExpired:
                yield name, "out of time"
    finally:
        for process in processes.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("TSPEC_DATA", "data"))
    parser.add_argument("--out", type=Path, default="runs/gpu-check")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options, deadline, outcomes = parser.parse_args(), time.monotonic() + SECONDS, []
    out = options.out
    if out.exists() and any(out.iterdir()):
        parser.error(f"{out} already holds results; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        variables = environment(Path(scratch))
        for stage in stages(options.data, out, Path(scratch), options.device):
            for name, outcome in run_stage(stage, out, variables, deadline):
                print(f"{name}: {outcome}", flush=True)
                outcomes.append((name, outcome))
    # One file as well, for where only a few can be brought back.
    (out / "all.txt").write_text(
        "".join(
            f"== {name}: {outcome}\n{(out / f'{name}.txt').read_text('utf-8', 'replace')}\n"
            for name, outcome in outcomes
        ),
        "utf-8",
    )
    sys.exit(any(outcome != "ok" for _, outcome in outcomes))


if __name__ == "__main__":
    main()
