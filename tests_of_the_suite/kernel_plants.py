"""Mistakes planted in the Triton kernels of `kernels/`, by editing their text."""

import runpy
import shutil
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

import pytest

from transformer_spec import Adapter


@dataclass(frozen=True)
class KernelPlant:
    component: str
    requirement: str = ""
    """The one that it breaks."""
    edits: tuple[str, ...] = ()
    """Old text, new text, and so on."""

    def write(self, folder):
        pytest.importorskip("triton")
        text = (Path(__file__).with_name("kernels") / f"tiled_{self.component}.py").read_text()
        for old, new in zip(self.edits[::2], self.edits[1::2], strict=True):
            assert old in text, old
            text = text.replace(old, new, 1)
        (path := folder / "kernel.py").write_text(text)
        return path

    def adapter(self):
        """Triton reads a kernel's file when it runs, so the adapter keeps the folder."""
        adapter, folder = Adapter("triton"), Path(tempfile.mkdtemp())
        weakref.finalize(adapter, shutil.rmtree, folder)
        adapter.component(runpy.run_path(str(self.write(folder)))[self.component])
        return adapter


def _in(component):
    return lambda requirement, *edits: KernelPlant(component, requirement, edits)


_softmax, _attention = _in("softmax"), _in("attention")

BY_FAULT = {
    "out-of-bounds": _softmax("KER-9", "powers.sum(), columns < width", "powers.sum()"),
    "output-unwritten": _softmax(
        "KER-10", "x.numel() // width,", "max(1, x.numel() // width - 1),"
    ),
    "strides-ignored": _softmax(
        "KER-11", "x.contiguous()", "x if x.stride(-1) == 1 else x.contiguous()"
    ),
    "tiles-joined-wrongly": _attention("ATT-1", "out * fade[:, None]", "out"),
    "last-tile": _attention("ATT-1", "keys[None, :] < n", "keys[None, :] >= 0"),
    "programs-race": _softmax("KER-12", "    powers =", "    tl.store(Y, x.max())\n    powers ="),
    "state-kept": _softmax(
        "KER-12",
        "y = torch.empty(x.shape, dtype=x.dtype, device=x.device)",
        "y = KEPT.setdefault((x.shape, x.dtype), torch.empty_like(x))",
        "def softmax",
        "KEPT = {}\ndef softmax",
    ),
}

IN_ATTENTION = {
    "a load with no mask": _attention(
        "KER-9", "tl.load(pointers, inside, 0.0)", "tl.load(pointers)"
    ),
    "a store with no mask": _attention("KER-9", "(pointers, tile, inside)", "(pointers, tile)"),
    "the grid rounded down": _attention(
        "KER-10", 'triton.cdiv(m, meta["TILE"])', 'max(1, m // meta["TILE"])'
    ),
    "an accumulator left empty": _attention("KER-10", "dq = torch.zeros", "dq = torch.empty"),
    "the strides of the keys for the values": _attention(
        "KER-11", "_load(V, sv, keys", "_load(V, (sv[0], sv[1], sk[2] // d_k * d_v, sv[3]), keys"
    ),
    "the strides of the output for its gradient": _attention(
        "KER-11", "(q, k, v, up, sums, dq", "(q, k, v, out, sums, dq"
    ),
    "a sum that is not atomic": _attention(
        "KER-12",
        "tl.atomic_add(pointers, ",
        "tl.store(pointers, tl.load(pointers, inside) + ",
    ),
    "the backward pass stops after one tile": _attention(
        "KER-13", "in range(0, m, TILE)", "in range(0, 1, TILE)"
    ),
    "positions in 16 bits": _attention(
        "KER-14",
        "seen = keys[None, :] < n",
        "seen = (keys[None, :] < n) & (keys.to(tl.int16) >= 0)",
    ),
}

KERNEL_PLANTS = BY_FAULT | IN_ATTENTION
