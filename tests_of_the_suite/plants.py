"""Every catalogued fault, planted by editing the text of a file in `specimens`.

A fault that needs a part which those files lack is planted in `zoo`, behind its adapter.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import zoo

SPECIMENS = Path(__file__).with_name("specimens")
PAPER = (SPECIMENS / "paper.py").read_text()


@dataclass(frozen=True)
class Plant:
    name: str
    """The definition to verify or, for `zoo`, the component."""
    edits: tuple[str, ...] = ()
    """Old text, new text, and so on."""
    in_zoo: str = ""
    file: str = "paper.py"
    variants: Mapping = field(default_factory=dict)
    """For `zoo`: the variants that hold the fault. They are declared."""
    pinned: str = ""
    """Its component, where the fault makes it look like something else."""

    def text(self):
        text = (SPECIMENS / self.file).read_text()
        for old, new in zip(self.edits[::2], self.edits[1::2], strict=True):
            assert old in text, old
            text = text.replace(old, new)
        return text

    def target(self, folder):
        """What to verify, and the options that select the faulty component."""
        if self.in_zoo:
            adapter = zoo.build(self.in_zoo, **self.variants)
            return adapter, {"components": [self.name], "expect": self.variants}
        (folder / "model.py").write_text(self.text())
        options = {"bind": {self.name: {"component": self.pinned}}} if self.pinned else {}
        return f"{folder / 'model.py'}:{self.name}", options


def _in(name, file="paper.py"):
    return lambda *edits: Plant(name, edits, file=file)


def _in_zoo(name):
    return lambda fault, **variants: Plant(name, in_zoo=fault, variants=variants)


rotary, own_attention, blocks = map(_in_zoo, ("rotary", "rotary_attention", "rotary_decoder"))
bias, latent, experts = map(_in_zoo, ("relative_bias", "latent_attention", "mixture_of_experts"))
sampler, clipping, schedule = map(_in_zoo, ("sampler", "gradient_clipping", "rate_schedule"))
attention, multi_head, norm = map(_in, ("attention", "MultiHeadAttention", "LayerNorm"))
encoder, decoder, model = map(_in, ("EncoderLayer", "DecoderLayer", "Transformer"))
positions, embedding, dropout = map(_in, ("PositionalEncoding", "Embedding", "Dropout"))
feed_forward, loss, mask = map(_in, ("FeedForward", "label_smoothed_loss", "causal_mask"))
cell, additive, local = (
    _in(name, "recurrent.py") for name in ("LSTMCell", "BahdanauAttention", "LuongLocalAttention")
)
kernel, llama, rms = (_in(name, "modern.py") for name in ("flash_attention", "Llama", "RMSNorm"))

SCALE = " / math.sqrt(query.size(-1))"
FILL = "scores.masked_fill(~mask & alive, -math.inf)"
ANGLE = "position / 10000 ** (2 * (column // 2) / d_model)"
SPLIT = "x.reshape(x.size(0), x.size(1), self.heads, -1).transpose(1, 2)"
VARIANCE = "(centred**2).mean(dim=-1, keepdim=True)"
ROOT = "torch.sqrt(variance + self.eps)"
FIRST = "self.norm_1(x + self.drop(self.attend(x, x, x, mask)))"
UNMASKED = "return softmax(scores) @ value"
LOG_P = "logits.float().log_softmax(dim=-1)"
MEAN = "(each * real).sum() / real.sum()"

PLANTS = {
    "scale-d-model": multi_head(
        "self.split(self.w_q(query))", "self.split(self.w_q(query)) / self.heads**0.5"
    ),
    "scale-missing": attention(SCALE, ""),
    "scale-d-k": attention(SCALE, " / query.size(-1)"),
    "scale-multiplied": attention(SCALE, " * query.size(-1) ** 0.5"),
    "scale-other-width": attention(SCALE, " / math.sqrt(-(-query.size(-1) // 8) * 8)"),
    "heads-reshaped": multi_head(SPLIT, "x.reshape(x.size(0), self.heads, x.size(1), -1)"),
    "heads-not-split": multi_head(SPLIT, "x.unsqueeze(1)"),
    "keys-reshaped": attention("key.transpose(-2, -1)", "key.reshape(key.mT.shape)"),
    "softmax-axis": multi_head(
        "softmax(scores) ", "scores.softmax(-2) ", " * alive", "", "~mask & alive", "~mask"
    ),
    "softmax-overflows": Plant("softmax", (" - scores.float().amax(dim=-1, keepdim=True)", "")),
    "projections-rectified": multi_head(SPLIT, f"{SPLIT}.relu()"),
    "attends-across-batch": Plant("multi_head_attention", in_zoo="across the batch"),
    "output-projection-missing": multi_head("self.w_o(joined)", "joined"),
    "projection-shared-by-heads": multi_head(
        *(
            text
            for r in "qkv"
            for text in (
                f"w_{r} = nn.Linear(d_model, d_model",
                f"w_{r} = nn.Linear(*[d_model // heads] * 2",
            )
        ),
        *(
            text
            for r in ("query", "key", "value")
            for text in (f"self.split(self.w_{r[0]}({r}))", f"self.w_{r[0]}(self.split({r}))")
        ),
    ),
    "keys-as-long-as-queries": multi_head(
        "self.split(self.w_k(key))", "self.split(self.w_k(key).view(query.shape))"
    ),
    "last-tile": attention(
        "    if mask is None:",
        "    if key.size(-2) > 64 and key.size(-2) % 64:\n"
        "        value = value * (torch.arange(key.size(-2)) < key.size(-2) // 64 * 64)[:, "
        "None]\n    if mask is None:",
    ),
    "half-accumulator": attention(
        "return weights @ value",
        "return sum((weights[..., None] * value[..., None, :, :]).unbind(-2))",
        UNMASKED,
        "return sum((softmax(scores)[..., None] * value[..., None, :, :]).unbind(-2))",
    ),
    "shapes-unchecked": attention("@ value", "@ value[..., : key.size(-2), :]"),
    "mask-ignored": attention(FILL, "scores"),
    "masks-misaligned": multi_head(
        "mask.unsqueeze(1)", "mask.repeat(self.heads, 1, 1).unflatten(0, (-1, self.heads))"
    ),
    "mask-fill-zero": attention("-math.inf", "-1e-9"),
    "mask-fill-finite": attention("-math.inf", "-1e4"),
    "mask-fill-overflows": attention("-math.inf", "-3e38"),
    "mask-after-softmax": attention(
        FILL, "scores", "softmax(scores) * alive", "softmax(scores) * mask"
    ),
    "mask-inverted": mask("dtype=torch.bool).tril(0)", "dtype=torch.bool).triu(1)"),
    "empty-rows": attention("~mask & alive", "~mask"),
    "causal-off-by-one": mask("tril(0)", "tril(1)"),
    "causal-reversed": model(
        "past = causal_mask(target.size(1))", "past = causal_mask(target.size(1)).T"
    ),
    "causality-missing": model("memory, past, real", "memory, None, real"),
    "causality-on-one-path": decoder(
        "x, x, x, tgt_mask)", "x, x, x, tgt_mask if torch.is_grad_enabled() else None)"
    ),
    "padding-on-query-axis": model(
        "memory, past, real",
        "memory, past & (target != PAD).unsqueeze(2), real",
        FILL,
        "scores.masked_fill(~mask, -6e4)",
        " * alive",
        "",
    ),
    "padding-unmasked": model("memory, past, real", "memory, past, None"),
    "padding-from-activations": multi_head(
        "        if mask is not None:",
        "        real = (key.sum(-1) != 0).unsqueeze(1)\n"
        "        mask = real if mask is None else mask & real\n        if mask is not None:",
    ),
    "float-mask-mishandled": Plant("attention", in_zoo="bias ignored"),
    "sample-variance": norm(ROOT, "(wide.std(dim=-1, keepdim=True) + self.eps)"),
    "eps-outside-root": norm(ROOT, "(variance.sqrt() + 10 * self.eps)"),
    "deviation-missing": norm(f"centred / {ROOT}", "centred"),
    "variance-not-rooted": norm(ROOT, "(variance + self.eps)"),
    "mean-kept": norm("wide - wide.mean(dim=-1, keepdim=True)", "wide"),
    "unit-length": norm(f"centred / {ROOT}", "nn.functional.normalize(wide, dim=-1)"),
    "norm-axis": norm(
        "wide.mean(dim=-1,",
        "wide.mean(dim=1,",
        "(centred**2).mean(dim=-1,",
        "(centred**2).mean(dim=1,",
    ),
    "variance-one-pass": norm(VARIANCE, "(wide**2).mean(-1, True) - wide.mean(-1, True) ** 2"),
    "eps-vanishes": norm("wide = x.float()", "wide = x", "eps=1e-6", "eps=1e-12"),
    "scalar-gain": norm("torch.ones(d_model)", "torch.ones(1)"),
    "residual-after-norm": encoder(
        FIRST,
        "self.norm_1(x) + self.drop(self.attend(*[self.norm_1(x)] * 3, mask))",
        "self.norm_2(y + self.drop(self.transform(y)))",
        "(y := self.norm_2(y)) + self.drop(self.transform(y))",
        "y = self.norm_1(x) + self.drop(self.attend(*[self.norm_1(x)] * 3, mask))",
        "y = (x := self.norm_1(x)) + self.drop(self.attend(x, x, x, mask))",
    ),
    "residual-missing": decoder("x + self.thin(self.look_across", "self.thin(self.look_across"),
    "residual-stale": encoder("self.norm_2(y +", "self.norm_2(x +"),
    "norm-missing": encoder("self.norm_1(x +", "(x +"),
    "queries-normed-only": encoder(
        FIRST,
        "x + self.drop(self.attend(self.norm_1(x), x, x, mask))",
        "self.norm_2(y + self.drop(self.transform(y)))",
        "y + self.drop(self.transform(self.norm_2(y)))",
    ),
    "cross-roles": Plant(
        "DecoderLayer",
        ("look_across(x, memory, memory", "look_across(memory, memory, x"),
        pinned="decoder_layer",
    ),
    "memory-unread": decoder("look_across(x, memory, memory, src_mask", "look_across(x, x, x"),
    "activation-missing": feed_forward("torch.relu(", "("),
    "activation-last": feed_forward("self.up(x)))", "self.up(x))).relu()"),
    "gain-missing": embedding(" * self.d_model**0.5", ""),
    "gain-twice": embedding("self.d_model**0.5", "self.d_model"),
    "gain-inverted": embedding("self.d_model**0.5", "self.d_model**-0.5"),
    "gain-after-positions": model(
        " * self.d_model**0.5",
        "",
        "self.embedding(tokens))",
        "self.embedding(tokens)) * self.embedding.d_model**0.5",
    ),
    "positions-missing": model("self.positions(self.embedding(tokens))", "self.embedding(tokens)"),
    "positions-by-batch": model("self.pe[: x.size(1)]", "self.pe[: x.size(0), None]"),
    "exponent-doubled": positions("(2 * (column", "(4 * (column"),
    "exponent-halved": positions("(2 * (column", "((column"),
    "exponent-sign": positions("position / 10000", "position * 10000"),
    "frequencies-unpaired": positions("2 * (column // 2)", "column"),
    "frequency-base": positions("(column // 2) / d_model", "(column // 2) // d_model"),
    "cosine-first": positions("column % 2 == 0", "column % 2 == 1"),
    "numbered-from-one": positions("torch.arange(d_model)", "torch.arange(1, d_model + 1)"),
    "table-not-cut": positions("self.pe[: x.size(1)]", "self.pe"),
    "angles-imprecise": positions(
        "torch.where(column % 2 == 0, angle.sin(), angle.cos())",
        "angle",
        "x + self.pe[: x.size(1)]",
        "x + torch.where(torch.arange(x.size(2)) % 2 == 0, self.pe.sin(), self.pe.cos())[: "
        "x.size(1)]",
    ),
    "table-not-cast": model('self.register_buffer("pe", ', "self.pe = ("),
    "odd-width": positions("angle.cos())", "angle[:, 1::2].cos().repeat_interleave(2, 1))"),
    "mask-detaches": multi_head(FILL, f"{FILL}.detach()"),
    "uninitialised": norm("torch.zeros(d_model)", "torch.empty(d_model)"),
    "parameters-shared": model(
        "[EncoderLayer(*sizes) for _ in range(layers)]", "[EncoderLayer(*sizes)] * layers"
    ),
    "sublayer-unused": decoder("self.look_across(x, memory, memory, src_mask)", "x"),
    "built-in-forward": multi_head(
        "self.w_o(joined)", "nn.Linear(*self.w_o.weight.shape, dtype=joined.dtype)(joined)"
    ),
    "backward-strided": feed_forward(
        "return self.down(torch.relu(self.up(x)))",
        "y = self.down(torch.relu(self.up(x)))\n        if y.requires_grad:\n"
        "            y.register_hook(lambda g: g.as_strided(y.shape, y.stride()))\n"
        "        return y",
    ),
    "input-overwritten": positions(
        "return x + self.pe[: x.size(1)]", "x += self.pe[: x.size(1)]\n        return x"
    ),
    "paths-disagree": feed_forward(
        "torch.relu(", "(torch.relu if torch.is_grad_enabled() else nn.functional.gelu)("
    ),
    "decoding-differs": Plant("transformer", in_zoo="cache forgets"),
    "input-not-shifted": Plant("transformer", in_zoo="not shifted"),
    "dropout-in-evaluation": encoder("if not self.training:", "if not self.rate:"),
    "dropout-after-sum": encoder(
        FIRST,
        "self.norm_1(self.drop(x + self.attend(x, x, x, mask)))",
        "y + self.drop(self.transform(y))",
        "self.drop(y + self.transform(y))",
    ),
    "dropout-switched-off": dropout("            return x\n", "            self.rate = 0\n"),
    "dropout-unscaled": dropout(" / (1 - self.rate)", ""),
    "dropout-twice": encoder("self.transform(y)", "self.drop(self.transform(y))"),
    "dropout-missing": encoder("self.drop(self.transform(y))", "self.transform(y)"),
    "rate-not-passed": model("self.thin = Dropout(dropout)", "self.thin = Dropout(0.1)"),
    "padding-counted": loss(MEAN, "(each * real).mean()"),
    "padding-trained": loss(MEAN, "each.mean()"),
    "smoothing-on-padding": loss(
        MEAN, "((1 - smoothing) * right * real + smoothing * spread).sum() / real.sum()"
    ),
    "loss-edge-case": loss(LOG_P, "logits.float().softmax(dim=-1).log()"),
    "step-off-by-one": Plant(
        "noam_rate", ("    return d_model**", "    step += 1\n    return d_model**")
    ),
    "adam-default-beta": Plant("adam", in_zoo="default beta"),
    "adam-default-eps": Plant("adam", in_zoo="default eps"),
    "adam-uncorrected": Plant("adam", in_zoo="no correction"),
    "finished-extended": Plant("beam_search", in_zoo="finished go on"),
    "raw-logits": Plant("beam_search", in_zoo="raw logits"),
    "cache-not-reordered": Plant("beam_search", in_zoo="rows kept"),
    "finished-dropped": Plant("beam_search", in_zoo="finished forgotten"),
    "penalty-wrong": Plant("beam_search", in_zoo="END not counted"),
    "stops-early": Plant("beam_search", in_zoo="stops at k"),
    "never-finishes": Plant("beam_search", in_zoo="needs an end"),
    "cell-activation": cell("* new.tanh()", "* new"),
    "cell-stale": cell("* new.tanh()", "* c.tanh()"),
    "backward-reads-padding": _in("Encoder", "recurrent.py")(
        "pack_padded_sequence(self.lookup(src), src_len)",
        "self.lookup(src)",
        "pad_packed_sequence(packed)[0]",
        "packed",
    ),
    "backward-misordered": _in("BiLSTM", "recurrent.py")("flip(self.right_to", "(self.right_to"),
    "padding-attended": additive(", pad_mask=None):", "):\n        pad_mask = None"),
    "score-tanh-missing": additive("torch.tanh(self.mix", "(self.mix"),
    "score-activation": additive("torch.tanh(self.mix", "torch.relu(self.mix"),
    "state-tanh-missing": _in("Attn", "recurrent.py")("torch.tanh(self.out", "(self.out"),
    "gaussian-width": local("(self.D / 2)", "self.D"),
    "gaussian-missing": local("align * bell", "align + 0 * bell"),
    "local-p-renormalised": local('bd", weights,', 'bd", weights / weights.sum(1, True),'),
    "window-wrong": local("mask & (distance.abs() <= self.D)", "mask"),
    "length-includes-padding": local("mask.sum(1, keepdim=True)", "keys.size(1)"),
    "query-not-previous": _in("BahdanauDecoder", "recurrent.py")(
        "context(hidden)], 2), hidden)",
        "hidden, hidden], 2), hidden)\n        output = output + context(new).mean()",
    ),
    "query-not-current": _in("LuongDecoder", "recurrent.py")("attention(h,", "attention(state[0],"),
    "feeding-lost": Plant("luong", in_zoo="nothing fed"),
    "groups-tiled": kernel("repeat_interleave(groups, 2)", "repeat(1, 1, groups, 1)"),
    "scale-argument-misused": kernel("(softmax_scale or q", "(q"),
    "alibi-reversed": kernel("scores - alibi", "scores + alibi"),
    "window-off-by-one": Plant("attention", in_zoo="window wide"),
    "cap-after-mask": kernel(
        "torch.tanh(scores / softcap)",
        "torch.tanh(scores.masked_fill(hidden, -torch.inf) / softcap)\n"
        "        hidden = hidden & False",
    ),
    "packing-leaks": Plant("attention", in_zoo="packing leaks"),
    "rotary-offset-lost": Plant("rotary", in_zoo="offset lost"),
    "rotary-pairs-mixed": llama(".repeat(1, 2)", ".repeat_interleave(2, 1)"),
    "rotary-one-sided": llama("rotate(k)", "k"),
    "rms-centred": rms("x.pow(2).mean(-1,", "x.var(-1, False,"),
    "rms-sum": rms("x.pow(2).mean(", "x.pow(2).sum("),
    "gate-misplaced": _in("SwiGLU", "modern.py")("value * F.silu(gate)", "F.silu(value * gate)"),
}

TODAYS_PLANTS = {
    "window-lost-in-decoding": Plant("attention", in_zoo="window lost"),
    "sinks-dropped": Plant("attention", in_zoo="sinks dropped"),
    "sinks-misused": Plant("attention", in_zoo="sinks reversed"),
    "cap-misshapen": Plant("attention", in_zoo="cap undivided"),
    "rotary-positions-rounded": rotary("positions cast"),
    "rotary-frequencies-rounded": rotary("frequencies cast"),
    "rotary-scaling-reversed": rotary("ramp reversed", rotary_scaling="llama3", rotary_factor=8.0),
    "bias-mirrored": bias("bias mirrored"),
    "bias-offset-lost": bias("bias from zero"),
    "qk-norm-skipped": own_attention("keys unnormed", head_norm="present"),
    "qk-norm-confused": own_attention("one norm", head_norm="present"),
    "output-gate-unsquashed": own_attention("raw gate", output_gate="present"),
    "latent-scale-partial": latent("content scale"),
    "latent-unnormalised": latent("raw latent"),
    "latent-key-unrotated": latent("key unturned"),
    "stream-from-norm": blocks("stream overwritten"),
    "output-norm-after-sum": blocks("norm after the sum", block_norms="sandwich"),
    "stream-added-twice": blocks("stream twice", block_layout="parallel"),
    "experts-unweighted": experts("unweighted"),
    "experts-overwritten": experts("experts overwrite"),
    "router-softmax-twice": experts("router softmax twice"),
    "router-picks-lowest": experts("worst experts"),
    "choice-bias-in-weights": experts("biased weights", choice_bias="present"),
    "shared-expert-lost": experts("shared lost", shared_expert="present"),
    "tokens-compete": experts("capacity"),
    "balance-unscaled": Plant("balancing_loss", in_zoo="balance unscaled"),
    "balance-counts-tokens": Plant("balancing_loss", in_zoo="load counted"),
    "temperature-misapplied": sampler("temperature multiplies"),
    "sampled-softmax-twice": sampler("sampler softmax twice"),
    "top-k-off-by-one": sampler("one too few"),
    "top-p-drops-crossing": sampler("crossing dropped"),
    "top-p-left-sorted": _in("restrict", "lone_parts.py")(
        "beyond.scatter(-1, order, beyond)", "beyond"
    ),
    "min-p-absolute": sampler("min-p absolute"),
    "penalty-favours-negative": sampler("penalty divides"),
    "penalty-compounds": sampler("penalty compounds"),
    "decay-without-rate": Plant("adam", in_zoo="decay unscaled"),
    "decay-lost": Plant("adam", in_zoo="no decay"),
    "betas-misused": Plant("adam", in_zoo="betas swapped"),
    "adam-eps-inside-root": Plant("adam", in_zoo="eps inside"),
    "clipped-apart": clipping("clipped apart"),
    "clipping-scales-up": clipping("always scaled"),
    "clipping-norm-wrong": clipping("norms summed"),
    "decay-clock-wrong": schedule("early clock"),
    "cosine-period-wrong": schedule("whole cosine"),
    "floor-on-top": schedule("floor on top", final_rate=0.1),
}
"""Those of the parts that version 1.3 of the spec added."""
PLANTS |= TODAYS_PLANTS
