"""The beam search and the BLEU of `zoo`."""

import copy

import sacrebleu
import torch

from transformer_spec import END, START


def beam_search(o, model, lengths, beam, alpha):
    if o.fault == "limit of the batch":
        lengths = [max(lengths)] * len(lengths)
    if o.fault == "beam shared by the batch":
        beam = max(1, beam // len(lengths))
    if o.fault == "rows kept":  # The model's rows start afresh for each sentence.
        return [
            search(o, copy.copy(model) if i else model, i, n + 50, beam, alpha)
            for i, n in reversed(list(enumerate(lengths)))
        ][::-1]
    return [search(o, model, i, length + 50, beam, alpha) for i, length in enumerate(lengths)]


def search(o, model, sentence, limit, beam, alpha):
    def penalty(length):
        return (length if o.length_penalty == "power" else (5 + length) / 6) ** alpha

    live, done = [([], 0.0)], []
    for length in range(1, limit + 1):
        options = []
        if o.fault == "rows kept":
            parents = (
                range(len(live)) if length > 2 else [0 if length > 1 else sentence] * len(live)
            )
            rows = model.step(
                torch.tensor(parents), torch.tensor([[START, *t][-1] for t, _ in live])
            )
        for row, (tokens, total) in enumerate(live):
            logits = rows[row] if o.fault == "rows kept" else model.logits(sentence, tokens)
            scores = logits if o.fault == "raw logits" else logits.log_softmax(-1)
            options += [([*tokens, t], total + s) for t, s in enumerate(scores.tolist())]
        if o.fault == "ties reversed":
            options.reverse()
        options.sort(key=lambda option: -option[1])
        width = {"pool": 2 * beam, "shrinking": beam - len(done)}.get(o.beam_step, beam)
        counted = length - (o.fault == "END not counted")
        ended = [(t[:-1], s / penalty(counted)) for t, s in options[:width] if t[-1] == END]
        done = ended or done if o.fault == "finished forgotten" else done + ended
        pool = options[: width if o.beam_step in ("shrinking", "top_k") else 2 * beam]
        live = [(t, s) for t, s in pool if t[-1] != END or o.fault == "finished go on"][:beam]
        if not live or (o.fault == "stops at k" and len(done) >= beam):
            break
        if done and max(s for _, s in done) >= live[0][1] / penalty(limit):
            break
    return max(done if o.fault == "needs an end" else done or live, key=lambda option: option[1])


def bleu(o, hypotheses, references):
    metric = sacrebleu.BLEU(
        tokenize="none" if o.fault == "split on spaces" else "13a",
        lowercase=o.fault == "case ignored",
        force=True,
    )
    return metric.corpus_score(hypotheses, references).score
