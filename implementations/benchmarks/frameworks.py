"""`python -m benchmarks.frameworks [TARGET]...` prints the table of docs/frameworks.md."""

import sys
import time
from collections import defaultdict
from importlib.metadata import version

from transformer_conformance import verify

PACKAGES = {
    "torch.nn": "torch",
    "jax": "jax",
    "flax": "flax",
    "keras": "keras",
    "huggingface": "transformers",
    "onnxruntime": "onnxruntime",
}


def rows(target: str) -> list[str]:
    """Components with the same outcome share a row."""
    started, report = time.monotonic(), verify(target)
    print(report, f"{time.monotonic() - started:.0f} s", sep="\n", file=sys.stderr)
    alike = defaultdict(list)
    for part in report.components:
        findings = ", ".join(f"{f.requirement} in {f.dtype}" for f in part.findings)
        variants = ", ".join(f"{name}={value}" for name, value in part.variants.items())
        alike[part.verdict, findings, variants].append(f"{part.name} {part.component}".strip())
    name = f"`{target}` {version(PACKAGES[target]).partition('+')[0]}"
    return [
        f"| {name} | {', '.join(parts)} | {' | '.join(outcome)} |"
        for outcome, parts in alike.items()
    ]


if __name__ == "__main__":
    print("| Target | Components | Verdict | Findings | Variants |", "|---" * 5 + "|", sep="\n")
    for each in sys.argv[1:] or PACKAGES:
        print(*rows(each), sep="\n", flush=True)
