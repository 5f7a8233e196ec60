"""A run in a process of its own, so that a target which crashes or hangs is only a finding."""

import multiprocessing
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from transformer_conformance import pulse
from transformer_conformance.report import ComponentReport, Report
from transformer_conformance.settings import Settings
from transformer_spec import InputError

_POLL_SECONDS = 0.2


def run_apart(
    target: str | None,
    settings: Settings,
    timeout: float,
    on_component: Callable[[ComponentReport], None],
) -> Report:
    """After each casualty a new process takes over, and is told which step to stay out of."""
    context = multiprocessing.get_context("spawn")
    done: list[ComponentReport] = []
    casualties: dict[str, str] = {}
    while True:
        receiver, sender = context.Pipe(duplex=False)
        entered = context.RawValue("d", 0.0)
        arguments = (sender, entered, target, settings, done, casualties)
        process = context.Process(target=_work, args=arguments)
        process.start()
        sender.close()
        step, ending = "", ""
        try:
            while not ending:
                if not receiver.poll(_POLL_SECONDS):
                    if (since := entered.value) and time.time() - since > timeout:
                        ending = f"does not return within {timeout:g} s (see --timeout)"
                    continue
                match receiver.recv():
                    case str() as step:
                        pass
                    case ComponentReport() as component:
                        done.append(component)
                        on_component(component)
                    case Report() as report:
                        process.join(1)  # Time to remove its scratch folder.
                        return report
                    case error:
                        raise error
        except EOFError:
            process.join(timeout)
            ending = _how_it_ended(process.exitcode)
        finally:
            process.kill()
            process.join()
            receiver.close()
        if not step or step in casualties:
            raise InputError(f"cannot load {target}: it {ending}")
        casualties[step] = ending


def _how_it_ended(status: int | None) -> str:
    if status and status < 0:
        return f"crashes the process with {signal.Signals(-status).name}"
    return f"ends the process with status {status}"


def _work(
    sender: Connection,
    entered: Any,
    target: str | None,
    settings: Settings,
    done: list[ComponentReport],
    casualties: dict[str, str],
) -> None:
    from transformer_conformance.runner import Run

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
    told = ""

    def listen(since: float) -> None:
        nonlocal told
        entered.value = since
        if told != (step := pulse.steps[-1] if pulse.steps else ""):
            sender.send(told := step)

    pulse.listeners.append(listen)
    pulse.casualties.update(casualties)
    try:
        sender.send(Run(target, settings).report(sender.send, done))
    except (InputError, OSError) as error:
        sender.send(error)
