"""The beam search and the BLEU of `zoo`."""

import sacrebleu

from transformer_spec import END


def beam_search(o, model, lengths, beam, alpha):
    if o.fault == "limit of the batch":
        lengths = [max(lengths)] * len(lengths)
    if o.fault == "beam shared by the batch":
        beam = max(1, beam // len(lengths))
    return [search(o, model, i, length + 50, beam, alpha) for i, length in enumerate(lengths)]


def search(o, model, sentence, limit, beam, alpha):
    def penalty(length):
        return (length if o.length_penalty == "power" else (5 + length) / 6) ** alpha

    live, done = [([], 0.0)], []
    for length in range(1, limit + 1):
        options = []
        for tokens, total in live:
            logits = model.logits(sentence, tokens)
            scores = logits if o.fault == "raw logits" else logits.log_softmax(-1)
            options += [([*tokens, t], total + s) for t, s in enumerate(scores.tolist())]
        if o.fault == "ties reversed":
            options.reverse()
        options.sort(key=lambda option: -option[1])
        width = {"pool": 2 * beam, "top_k_ends": beam, "shrinking": beam - len(done)}[o.beam_step]
        counted = length - (o.fault == "END not counted")
        ended = [(t[:-1], s / penalty(counted)) for t, s in options[:width] if t[-1] == END]
        done = ended or done if o.fault == "finished forgotten" else done + ended
        pool = options[: width if o.beam_step == "shrinking" else 2 * beam]
        live = [(t, s) for t, s in pool if t[-1] != END or o.fault == "finished go on"][:beam]
        if not live or (o.fault == "stops at k" and len(done) >= beam):
            break
        if done and max(s for _, s in done) >= live[0][1] / penalty(limit):
            break
    return max(done or live, key=lambda option: option[1])


def bleu(o, hypotheses, references):
    metric = sacrebleu.BLEU(
        tokenize="none" if o.fault == "split on spaces" else "13a",
        lowercase=o.fault == "case ignored",
        force=True,
    )
    return metric.corpus_score(hypotheses, references).score
