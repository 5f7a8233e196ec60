"""Listens to a running script, and hands what it does to the checks."""

import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from transformer_conformance.records.settings import Settings
from transformer_conformance.reporting.results import Unjudged
from transformer_conformance.watching.decoding.loop import Loop
from transformer_conformance.watching.decoding.steps import Step
from transformer_conformance.watching.ledger import Ledger
from transformer_conformance.watching.model import Models
from transformer_conformance.watching.recording.calls import Site, Snapshot, source_line
from transformer_conformance.watching.recording.passes import Entry, Product, token_entry
from transformer_conformance.watching.recording.tape import Function
from transformer_conformance.watching.recording.tracer import Listener, Tracer
from transformer_conformance.watching.training.backward import Backward
from transformer_conformance.watching.training.dropout import Modes
from transformer_conformance.watching.training.end_token import EndTokens
from transformer_conformance.watching.training.parameters import judge_learning, judge_tying
from transformer_conformance.watching.training.updates import Updates

_JUDGED_UPDATES = 10
"""Later updates are only counted, but for two after each of the first evaluations."""
_LOOKS_PER_UPDATE, _RETURNS_TO_TRAINING = 2, 3
_PASSES_PER_SITE, _LONE_PASS_COST, _SNAPSHOTS_PER_SITE = 300, 25, 4
"""One line of a script is followed for a long decoding loop, or for a few validation batches."""
_MOST_PASSES, _MOST_DISCARDS = 1024, 64
"""A script that makes no update in so many backward passes is stopped too."""


class Watcher(Listener):
    def __init__(
        self, settings: Settings, limit: int | None = None, stop: Callable[[], None] = lambda: None
    ) -> None:
        """`stop` is called after `limit` updates."""
        self.settings, self.limit, self.stop = settings, limit, stop
        self.ledger, self.tracer = Ledger(), Tracer(self)
        self.models, self._modes = Models(self.tracer), Modes(self.ledger)
        self._updates = Updates(self.ledger, self.tracer.weights.all)
        self._ends = EndTokens(self.ledger)
        self._loop: Loop | None = None
        self._used, self._feeding = 0, 0
        """The weights of all passes, and of those that were trained."""
        self._returns = 0
        self._judged_until = max(limit or 0, _JUDGED_UPDATES)
        self._spent: Counter[Site] = Counter()
        self._snapshots: Counter[Site] = Counter()
        self._stepping: list[Optimizer] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        clip = clip_grad._clip_grads_with_norm_

        def clipping(
            parameters: Any, max_norm: float, total_norm: Tensor, foreach: Any = None
        ) -> None:
            parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            with self._aside():
                self._updates.clipping(parameters, float(max_norm), float(total_norm))
            clip(parameters, max_norm, total_norm, foreach)

        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(patch.object(clip_grad, "_clip_grads_with_norm_", clipping))
            stack.enter_context(patch.object(nn.utils, "clip_grads_with_norm_", clipping))
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            stack.enter_context(self.tracer)
            yield

    def finish(self) -> Ledger:
        ledger, updates = self.ledger, self._updates
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.tracer.end_pass()
        with self._aside():
            self._end_loop()
            self._modes.finish()
            self._ends.finish()
            updates.finish(torch.distributed.get_world_size() if is_distributed else 1)
            ledger.seen["updates"] = updates.count
            if feeding := self.tracer.weights.among(self._feeding):
                judge_learning(ledger, self.models.trained, feeding, updates)
                learnt = [weight for weight in feeding if id(weight) in updates.changed]
                ledger.weights = [float(weight.detach().double().sum()) for weight in learnt]
        self.tracer.release()
        if not ledger.rank:
            with self._aside(), self.tracer.removed():
                self.models.verify(ledger, self.settings)
        return ledger

    def wants(self, site: Site) -> bool:
        with self._aside():
            self._updates.notice_update()
        self._stop_if_done()
        if torch.is_grad_enabled() and self.ledger.seen["training passes"]:
            return self._updates.count < self._judged_until
        return self._spent[site] < _PASSES_PER_SITE

    def entered(self, entry: Entry) -> None:
        with self._aside():
            self.ledger.device = entry.table.device.type
            self._modes.entered(entry)
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                self.ledger.rank = torch.distributed.get_rank()
            is_training = torch.is_grad_enabled() and self.ledger.seen["training passes"]
            is_training = is_training and entry.in_training_mode
            continues = self._loop and entry.ids is not None and self._loop.may_continue(entry.ids)
            if not (is_training or continues) and self._snapshots[entry.site] < _SNAPSHOTS_PER_SITE:
                self._snapshots[entry.site] += 1
                entry.snapshot = Snapshot(
                    root for call in entry.calls for root in (call.module, *call.values)
                )

    def passed(self, entries: list[Entry], head: Product) -> None:
        with self._aside():
            entry = token_entry(entries, head.output.shape[-1])
            self._used |= head.weight_bits
            step, loop = Step.of(entry, head), self._loop
            continues = bool(step and loop and loop.add(step))
            if step and not continues:
                self._end_loop()
                self._loop = Loop(step)
            self._spent.update({e.site: 1 if continues else _LONE_PASS_COST for e in entries})
            self.models.note(head, is_trained=False)
            if not head.output.requires_grad:
                self.ledger.seen["passes without gradients"] += 1
                self._modes.evaluated(entry, head)
                if (
                    self._updates.count >= self._judged_until
                    and self._returns < _RETURNS_TO_TRAINING
                ):
                    self._judged_until, self._returns = self._updates.count + 2, self._returns + 1

    def backward(self, function: Function, args: Any, kwargs: Any, heads: list[Product]) -> Any:
        if function is torch.autograd.grad and not self._asks_for_parameters(args):
            return function(*args, **kwargs)  # A penalty or a saliency map, and no training.
        with self._aside():
            if self._loop and self._loop.last.has_gradient:
                self._loop = None
            self._end_loop()
            self._updates.before_backward()
        self._stop_if_done()
        may_look = bool(heads) and self._updates.round.passes < _LOOKS_PER_UPDATE
        may_look &= not any(entry.is_sharded for head in heads for entry in head.entries)
        backward = Backward(self.ledger, heads, self.tracer, source_line())
        with backward.listening():
            result = function(*args, **(kwargs | {"retain_graph": True} if may_look else kwargs))
        with self._aside():
            self.ledger.seen["training passes"] += 1
            weighings = backward.judge(may_look, self._ends)
            self._updates.after_backward(weighings, checksum := backward.checksum())
            self.ledger.batches += [checksum] if checksum else []
            for head in backward.products:
                self._note_trained(head, backward.at)
            # A reentrant checkpoint gives its weights a gradient only if its input has one, so a
            # gradient for a frozen table could change what the script computes.
            trainable = (w for w in self.tracer.weights.among(self._feeding) if w.requires_grad)
            self.tracer.may_thaw = set(map(id, trainable)) <= self._updates.with_gradient
        return result

    def _asks_for_parameters(self, args: Any) -> bool:
        return any(isinstance(wanted, nn.Parameter) for wanted in args[1])

    def _note_trained(self, head: Product, at: str) -> None:
        entries = sorted((e for e in head.entries if not e.is_spent), key=lambda e: e.number)
        if not entries:
            return
        entry = token_entry(entries, head.output.shape[-1])
        self._feeding |= head.weight_bits
        self.models.note(head, is_trained=True)
        if entry.learns:
            self._modes.trained(entry, head, at)
        if head.tape:
            judge_tying(self.ledger, entry.table, self.tracer.weights.among(head.own_bits))

    def _end_loop(self) -> None:
        loop, self._loop = self._loop, None
        if loop and loop.links:
            self.ledger.seen["cached decoding steps" if loop.cached else "decoding steps"] += len(
                loop.links
            )
            self.ledger.merge(loop.judge(self.ledger))
            if loop.cached:
                self.models.note_cached_loop(loop.first.entry)

    def _before_step(self, optimiser: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """An optimiser that wraps another counts once. A closure makes the gradients later."""
        self._stepping.append(optimiser)
        if len(self._stepping) > 1 or self.tracer.is_paused:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            with self._aside():
                if self._is_in_use(optimiser):
                    self._updates.before_step(optimiser)
            return None

        def followed() -> Any:
            loss = closure()
            with self._aside():
                self._updates.before_step(optimiser)
            return loss

        if len(args) > 1:
            return (args[0], followed, *args[2:]), kwargs
        return args, kwargs | {"closure": followed}

    def _is_in_use(self, optimiser: Optimizer) -> bool:
        """Before training, a script may step a dummy optimiser, as to plot its schedule."""
        if self.ledger.seen["training passes"]:
            return True
        used = set(map(id, self.tracer.weights.among(self._used)))
        parameters = (p for group in optimiser.param_groups for p in group["params"])
        return any(id(p) in used or p.grad is not None for p in parameters)

    def _after_step(self, optimiser: Optimizer, args: Any, kwargs: Any) -> None:
        self._stepping.pop()
        if not self._stepping and not self.tracer.is_paused:
            with self._aside():
                self._updates.after_step(optimiser)
            self._stop_if_done()

    def _stop_if_done(self) -> None:
        updates, now = self._updates, self._updates.round
        is_stuck = now.passes >= _MOST_PASSES or now.discards >= _MOST_DISCARDS
        if self.limit and (updates.count >= self.limit or is_stuck):
            self.ledger.state("script", "stopped", "there; --updates all follows it to its end")
            self.stop()

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """The checks' own work is not traced, and their errors never reach the script."""
        was_paused, self.tracer.is_paused = self.tracer.is_paused, True
        try:
            with warnings.catch_warnings(), torch.no_grad(), torch.autocast("cpu", enabled=False):
                warnings.simplefilter("ignore")
                yield
        except Exception as error:
            where = inspect.trace()[-1]
            reason = f"tspec raised {error!r} in {where.function}, line {where.lineno}"
            item = Unjudged(name="a check", kind="function", reason=reason, blocks=True)
            self.ledger.merge(Ledger(unjudged=[item]))
            self.ledger.is_closed = True
        finally:
            self.tracer.is_paused = was_paused
