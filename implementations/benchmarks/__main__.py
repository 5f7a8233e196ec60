"""`python -m benchmarks [CASE]...` prints a Markdown table for each case."""

from pathlib import Path
from typing import Annotated

import typer

from benchmarks import cases, contest, entrants

_TABLES = {"cpu": cases.ON_CPU, "cuda": cases.ON_GPU, "rehearsal": cases.REHEARSAL}


def main(
    names: Annotated[list[str] | None, typer.Argument(help="By default, every case.")] = None,
    data: Annotated[Path, typer.Option(envvar="TSPEC_DATA", exists=True)] = Path("data"),
    work: Annotated[Path, typer.Option(help="Keeps the models.")] = Path("runs/benchmark"),
    table: Annotated[str, typer.Option(help="cpu, cuda or rehearsal.")] = "cpu",
    rounds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    for given, known in ([table], _TABLES), (names or [], _TABLES.get(table, {})):
        if unknown := set(given) - set(known):
            raise typer.BadParameter(f"{min(unknown)}; choose from {', '.join(known)}")
    failed = False
    for name in names or _TABLES[table]:
        case = _TABLES[table][name]
        if isinstance(case, cases.Training):
            field = entrants.for_training(case, data, "cuda" if table == "cuda" else "cpu")
        else:
            field = entrants.for_decoding(case, data, work)
        played = list(contest.rounds(field, rounds))
        print(f"\n### {name}\n", *contest.table(played), sep="\n", flush=True)
        failed |= not all(result["rate"] for one in played for _, result in one.values())
    raise typer.Exit(failed)


if __name__ == "__main__":
    typer.run(main)
