"""The command, or the call, that runs one check again on the same cases."""

import shlex

from transformer_conformance.records.settings import Settings
from transformer_conformance.records.target_component import TargetComponent, TargetModel
from transformer_conformance.running.targets import Target


def replay(
    target: Target,
    settings: Settings,
    entry: TargetComponent | TargetModel,
    requirement: str,
    dtype: str | None,
) -> str:
    options: dict[str, object] = {"seed": settings.seed}
    if settings.profile != Settings.profile:
        options["profile"] = settings.profile
    if settings.device:
        options["device"] = settings.device
    selection = {"component": entry.component, "check": requirement} | (
        {"dtype": dtype} if dtype else {}
    )
    if target.live:
        keywords = {f"{name}s": [value] for name, value in selection.items()} | options
        keywords |= {"expect": dict(settings.expect)} if settings.expect else {}
        keywords |= {"bind": dict(settings.bind)} if settings.bind else {}
        keywords |= {"shape": dict(settings.shape)} if settings.shape else {}
        arguments = (f"{name}={value!r}" for name, value in keywords.items())
        subject = "model, example=example" if target.models else entry.name or target.name
        return f"verify({subject}, {', '.join(arguments)})"
    pairs = [*selection.items(), *options.items()]
    pairs += [("expect", f"{name}={value}") for name, value in settings.expect.items()]
    pairs += [("shape", f"{a}={','.join(map(str, settings.held[a]))}") for a in settings.shape]
    words = (word for name, value in pairs for word in (f"--{name}", str(value)))
    name = f"{target.place}:{entry.name}" if entry.name else entry.target
    return shlex.join(["tspec", "verify", name, *words])
