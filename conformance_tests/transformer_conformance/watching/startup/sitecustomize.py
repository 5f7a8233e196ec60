"""Python runs this as it starts, in each process of a watched script: its folder is on PYTHONPATH.

It loads nothing until the script has imported PyTorch, which may depend on what the script does
first, such as setting CUDA_VISIBLE_DEVICES.
"""

import importlib.machinery
import importlib.util
import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

FOLDER = Path(os.environ["TSPEC_WATCH_FOLDER"])


class AfterTorch:
    def find_spec(self, name: str, *_: object) -> Any:
        if name != "torch":
            return None
        place = sys.meta_path.index(self)
        del sys.meta_path[place]
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(place, self)  # A library may only be asking whether it is there.
        if spec:
            execute = spec.loader.exec_module

            def execute_and_watch(module: object) -> None:
                execute(module)
                sys.meta_path.remove(self)
                importlib.import_module("transformer_conformance.watching.process").start(FOLDER)

            spec.loader.exec_module = execute_and_watch
        return spec


def note_crash(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    with suppress(OSError):
        text = "".join(traceback.format_exception_only(error)).strip()
        (FOLDER / f"{os.getpid()}.error").write_text(text, encoding="utf-8")
    sys.__excepthook__(kind, error, trace)


sys.excepthook = note_crash
sys.meta_path.insert(0, AfterTorch())

# The environment's own sitecustomize, which this one hides, still runs.
sys.path.remove(str(Path(__file__).parent))
if (hidden := importlib.machinery.PathFinder.find_spec(__name__)) and hidden.loader:
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
