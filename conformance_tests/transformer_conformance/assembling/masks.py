"""The masks that a model's own code would be given: the padding of its source, and a causal one.

A mask has the right form if the attention weights are zero just where it hides.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from transformer_conformance.assembling.arguments import Arguments, Mask
from transformer_conformance.assembling.probe import Probe, Sight, same
from transformer_conformance.binding import hints
from transformer_conformance.binding.mask_forms import LENGTHS, PER_KEY, PER_QUERY
from transformer_conformance.binding.pins import Pin
from transformer_conformance.records.exceptions import Raised

_MOST_UNNAMED = 6
_OF_TARGET = r".*\b(tgt|trg|tar|target|dec\w*|causal|look|future|subsequent|no ?pe[ae]k|y)\b.*"
_CAUSAL = r".*(causal|look|future|subsequent).*"
_OF_ATTENTION = r"(.*\b(att\w*|pad\w*|key|src|source|tgt|trg|target|causal|memory)\b.*)?mask"
_PADDING_FORMS = sorted(PER_KEY, key=lambda form: form.shape != "batch, keys") + PER_QUERY
_CAUSAL_FORMS = sorted(PER_QUERY, key=lambda form: form.shape != "queries, keys")


class Masks:
    def __init__(self, probe: Probe, pin: Pin, arguments: Arguments, free: list[str]) -> None:
        """`free` are the arguments that the call leaves at None."""
        self._probe, self._pin, self.arguments = probe, pin, arguments
        blank = [name for name, x in arguments.given.items() if isinstance(x, Mask)]
        names = [name for name in (*blank, *free) if not hints.matches(hints.QUERY_MASK, name)]
        self.named = [name for name in names if self._is_named(name)]
        unnamed = [name for name in names if name not in self.named][:_MOST_UNNAMED]
        self.unused: list[str] = []
        """The arguments that may be masks, and are given none that hides anything."""
        # Those whose names tell come first, so that a general one is not taken for them.
        self.named.sort(key=lambda n: [not hints.matches(x, n) for x in (_CAUSAL, hints.PADDING)])
        for name in self.named + unnamed:
            if mask := self._choose(name):
                self.arguments = self.arguments.but(name, mask)
            else:
                self.unused.append(name)

    def _is_named(self, name: str) -> bool:
        is_pinned = name in self._pin.masks or self._pin.arguments.get(name) == "mask"
        return is_pinned or hints.matches(hints.MASK, name)

    def _choose(self, name: str) -> Mask | None:
        probe, arguments = self._probe, self.arguments
        before, sight = probe.output(arguments), probe.sight(arguments)
        wanted = [
            mask for mask in self._purposes(name, sight) if not _all_obey(sight, arguments, mask)
        ]
        is_ignored = same(before, probe.output(arguments, {name: _Unusable()}))
        fallback, is_optional = None, not isinstance(arguments.given.get(name), Mask)
        for purpose in wanted:
            forms = _CAUSAL_FORMS if purpose.purpose == "causal" else _PADDING_FORMS
            forms = [x for x in forms if x.encoding != LENGTHS or purpose.purpose != "gap"]
            pinned = self._pin.masks.get(name)
            if pinned in forms:
                return replace(purpose, form=pinned or purpose.form)
            obeying = _count_obeying(sight, arguments, purpose)
            for mask in (replace(purpose, form=form) for form in ([] if pinned else forms)):
                other, opened = (arguments.but(name, m) for m in (mask, _opened(mask)))
                # The mask must add to what the model does without it, and not replace that.
                if is_optional and not same(before, probe.output(opened)):
                    continue
                if (after := probe.output(other)) is None:
                    continue
                fallback = fallback or (mask if purpose is wanted[0] else None)
                if is_ignored:
                    break
                if not same(before, after) and self._obeying(other, mask) > obeying:
                    return mask
        # A mask that works in no form is passed all the same, for the observation to say why.
        return fallback if hints.matches(_OF_ATTENTION, name) else None

    def _obeying(self, arguments: Arguments, mask: Mask) -> int:
        try:
            return _count_obeying(self._probe.sight(arguments), arguments, mask)
        except Raised:
            return 0

    def _purposes(self, name: str, sight: Sight) -> Iterator[Mask]:
        """A name that tells decides, so that two masks which the code exchanges are a fault."""
        form = _PADDING_FORMS[0]
        source, *others = self.arguments.sequences
        is_padding = hints.matches(hints.PADDING, name)
        is_causal = hints.matches(_CAUSAL, name)
        if not others:
            causal = Mask(form, source, source, "causal")
            purpose = "gap" if _count_obeying(sight, self.arguments, causal) else "padding"
            yield from [replace(causal, purpose=purpose)] * (not is_causal)
            yield from [causal] * (not is_padding)
            return
        if hints.matches(f"{_OF_TARGET}|x|q(uery)?", source) or hints.matches(
            hints.SOURCE, others[0]
        ):
            source, others = others[0], [source]
        target = others[0]
        crosses = hints.matches(hints.CROSS, name)
        of_target = hints.matches(_OF_TARGET, name) and not crosses
        of_source = crosses or (hints.matches(hints.SOURCE, name) and not of_target)
        if not of_target:
            yield from [Mask(form, source, source, "padding")] * (not crosses)
            yield Mask(form, source, target, "padding")
        if not (of_source or is_padding):
            yield Mask(form, target, target, "causal")
        if not (of_source or of_target):
            yield Mask(form, target, source, "padding")
            yield Mask(form, source, source, "causal")


class _Unusable:
    """Only code that never reads an argument can take this for it."""


def _opened(mask: Mask) -> Mask:
    return replace(mask, purpose="open")


def _obeyed(sight: Sight, arguments: Arguments, mask: Mask) -> Iterator[bool]:
    """For each attention over the keys that the mask hides. Padding has the same keys for all."""
    keys = arguments.length(mask.hides)
    rows = {arguments.length(name) for name in arguments.sequences}
    for queries in [keys] if mask.purpose == "causal" else rows:
        allowed = torch.from_numpy(mask.allowed(queries, keys))
        judged = slice(None) if mask.purpose == "causal" else slice(queries // 2, -2)
        for weights in sight.weights(queries, keys):
            seen = (weights.cpu() > 0).any(0)
            yield bool(not seen[judged][~allowed[judged]].any() and seen[allowed].any())


def _count_obeying(sight: Sight, arguments: Arguments, mask: Mask) -> int:
    return sum(_obeyed(sight, arguments, mask))


def _all_obey(sight: Sight, arguments: Arguments, mask: Mask) -> bool:
    obeyed = list(_obeyed(sight, arguments, mask))
    return bool(obeyed) and all(obeyed)
