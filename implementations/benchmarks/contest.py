"""Running entrants in turns, each in a process of its own, and comparing them round by round."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

Result = dict[str, float]
"""`rate` in real tokens a second, `start_up` in seconds, `memory` in bytes, and perhaps `bleu`."""


@dataclass(frozen=True)
class Entrant:
    """`python -m module JOB` prints its result as its last line."""

    name: str
    module: str
    job: Mapping[str, Any]
    environment: Mapping[str, str] = field(default_factory=dict)
    setting: str = ""
    """Of the entrants with one name, the fastest in a heat goes on."""

    def run(self) -> Result:
        job = json.dumps({**self.job, "launched": time.time()}, default=str)
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            process = subprocess.Popen(
                [sys.executable, "-m", self.module, job],
                env={**os.environ, "HF_HUB_OFFLINE": "1", **self.environment},
                stdout=output,
                stderr=errors,
            )
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            output.seek(0)
            errors.seek(0)
            if process.returncode:
                print(f"{self.name} failed:\n{errors.read()[-3000:]}", file=sys.stderr)
                return {"rate": 0.0}
            return {"memory": usage.ru_maxrss * 1024, **json.loads(output.readlines()[-1])}


def _fastest(rivals: Sequence[Entrant]) -> Entrant:
    def rate(entrant: Entrant) -> float:
        found = entrant.run()["rate"]
        print(f"heat: {entrant.name} ({entrant.setting}): {found:,.0f}", file=sys.stderr)
        return found

    return max(rivals, key=rate) if len(rivals) > 1 else rivals[0]


def rounds(entrants: Sequence[Entrant], count: int) -> Iterator[dict[str, tuple[Entrant, Result]]]:
    """The order turns round each time, so that a drift of the machine favours nobody."""
    field = [_fastest(list(rivals)) for _, rivals in groupby(entrants, lambda e: e.name)]
    for number in range(count):
        yield {e.name: (e, e.run()) for e in field[:: -1 if number % 2 else 1]}


def table(played: Sequence[Mapping[str, tuple[Entrant, Result]]]) -> Iterator[str]:
    """Medians, with the range of the ratio. A quantised peer is set against our quantised path."""
    yield "| Entrant | Tokens/s | Ours over it | Start-up | Memory | BLEU |"
    yield "|---|---|---|---|---|---|"
    for name, (entrant, _) in played[0].items():
        results = [one[name][1] for one in played]
        if not all(result["rate"] for result in results):
            yield f"| {name} | failed | | | | |"
            continue
        median = {key: statistics.median(r[key] for r in results) for key in results[0]}
        ours = "tspec int8" if name == "ctranslate2 int8" else "tspec"
        ratios = [one[ours][1]["rate"] / one[name][1]["rate"] for one in played]
        cells = (
            f"{name} ({entrant.setting})" if entrant.setting else name,
            f"{median['rate']:,.0f}",
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
            * (name != ours),
            f"{median['start_up']:.1f} s" if "start_up" in median else "",
            f"{median['memory'] / 1e9:.2f} GB" if "start_up" in median else "",
            f"{median['bleu']:.2f}" if "bleu" in median else "",
        )
        yield f"| {' | '.join(cells)} |"
