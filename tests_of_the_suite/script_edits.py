"""Edits of scripts/language_model.py. Each is a mapping from old text to new."""

from pathlib import Path

SOURCE = (Path(__file__).parent / "scripts" / "language_model.py").read_text("utf-8")


def edited(edits):
    source = SOURCE
    for old, new in edits.items():
        assert old in source, old
        source = source.replace(old, new)
    return source


SHIFT = "logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()"
LOSS = 'F.cross_entropy(logits, labels, reduction="sum")'
LABELS = "ids.masked_fill(~real, -100)"
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 0.1)"
STEP, CLEAR, BACKWARD = "optimiser.step()", "optimiser.zero_grad()", "loss.backward()"
OPTIMISER = "optimiser = torch.optim.AdamW(model.parameters(), 0.01)"
VISIBLE = "causal & real[:, None, None, :]"
NUCLEUS = "(ranked.cumsum(-1) - ranked < 0.9)"
LAYER = "layer(x, visible, cache)"
THEN, THEN_IN_PASS = "\n" + 8 * " ", "\n" + 12 * " "

TRAINING_ONLY = {"sample()\nsearch()": ""}
DECODING_ONLY = {"\ntrain()": ""}
UNCACHED = {
    "\nsearch()": """
ids = torch.tensor([[START, 9, 5]])
for _ in range(3):
    ids = torch.cat([ids, model(ids)[:, -1:].argmax(-1)], 1)"""
}
UNMASKED_ALONE = {VISIBLE: "(causal | (len(ids) == 1)) & real[:, None, None, :]"}
RAGGED = {"[12, *torch": "[int(torch.randint(10, 13, ())), *torch"}
CHECKPOINTS = {
    LAYER: "torch.utils.checkpoint.checkpoint(layer, x, visible, cache, use_reentrant=True)"
}
ADAPTERS = {
    OPTIMISER: f"""
class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = base, nn.Linear(WIDTH, 2, bias=False)
        self.up = nn.Parameter(torch.zeros(2, 3 * WIDTH))

    def forward(self, x):
        return self.base(x) + self.down(x) @ self.up

for layer in model.requires_grad_(False).layers:
    layer.qkv = Adapted(layer.qkv)
{OPTIMISER}"""
}
FUSED = {
    "def batch(": """
class Fused(torch.autograd.Function):
    @staticmethod
    def forward(context, states, table, labels):
        log_p, counts = (states @ table.T).log_softmax(-1), (labels >= 0)[:, None]
        wanted = (0.9 * F.one_hot(labels.relu(), VOCABULARY) + 0.1 / VOCABULARY) * counts
        slopes = log_p.exp() * counts - wanted
        context.save_for_backward(slopes @ table, slopes.T @ states)
        return -(wanted * log_p).sum()

    @staticmethod
    def backward(context, scale):
        return *(scale * gradient for gradient in context.saved_tensors), None

def batch(""",
    "self.head(self.norm(x))": "self.norm(x)",
    LOSS: "Fused.apply(logits, model.head.weight, labels)",
    **TRAINING_ONLY,
}
RATE_BY_HAND = {
    "scheduler = torch.optim.lr_scheduler.LambdaLR(optimiser, share_of_peak)": "",
    "scheduler.step()": "",
    "for _ in range(UPDATES):": (
        f'for n in range(UPDATES):{THEN}optimiser.param_groups[0]["lr"] = 0.01 * share_of_peak(n)'
    ),
}
DRAW = "torch.multinomial(kept, 1)"
RACE = {DRAW: "(kept / torch.empty_like(kept).exponential_()).argmax(-1, keepdim=True)"}
GUMBEL = {DRAW: "(kept.log() - (-torch.rand_like(kept).log()).log()).argmax(-1, keepdim=True)"}
HALF = {"\nsample()\nsearch()": "\nmodel.bfloat16()\nsample()"}
SHORT_NUCLEUS = {NUCLEUS: "((ranked.cumsum(-1) < 0.9) | (ranked == ranked[:, :1]))"}
HEAD_APART = {
    "self.head(self.norm(x))": "self.norm(x)",
    "draw(model(ids, real, positions, caches)[:, -1])": (
        "draw(model.head(model(ids, real, positions, caches)[:, -1]))"
    ),
    "\nsearch()": "",
    **DECODING_ONLY,
}
LEFT_PADDED = {"[batch(), batch()]": '[batch("left"), batch("left")]', **TRAINING_ONLY}
END_PADS = {"rows, True, PAD": "rows, True, END"}
PACKED = {
    "logits = model(ids, real)": "logits = model(ids, real, torch.arange(14).expand(4, 14) % 5)",
    **TRAINING_ONLY,
}
SCALED = {
    "UPDATES = 3": 'UPDATES, scaler = 3, torch.amp.GradScaler("cpu")',
    BACKWARD: "scaler.scale(loss).backward()",
    STEP: f"scaler.step(optimiser){THEN}scaler.update()",
}
MASKED_LANGUAGE = {
    VISIBLE: "real[:, None, None, :]",
    "labels = ids.masked_fill(~real, -100)": (
        "chosen = real & (torch.rand(ids.shape) < 0.4)\n"
        "    labels = ids.masked_fill(~chosen, -100)\n"
        "    ids = ids.masked_fill(chosen & (torch.rand(ids.shape) < 0.8), 3)"
    ),
    SHIFT: "logits.flatten(0, 1), labels.flatten()",
    **TRAINING_ONLY,
}
CLASSIFIER = {
    VISIBLE: "real[:, None, None, :]",
    "self.head.weight = self.tokens.weight": "self.head = nn.Linear(WIDTH, 2)",
    "self.head(self.norm(x))": "self.head(self.norm(x)[:, 0])",
    SHIFT: "logits, ids[:, 1] % 2",
    "/ count": "/ 8",
    **TRAINING_ONLY,
}


def by_hand(sign):
    return {STEP: f"[p.data.add_(p.grad, alpha={sign}0.5) for p in model.parameters()]"}


def own_adam(mean, square):
    """With these expressions for the corrected moments."""
    source = f"""
class Adam(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            m, v = (self.state[p].setdefault(name, torch.zeros_like(p)) for name in "mv")
            t = self.state[p]["t"] = self.state[p].get("t", 0) + 1
            m.lerp_(p.grad, 0.1), v.lerp_(p.grad**2, 0.01)
            p -= group["lr"] * ({mean}) / (({square}).sqrt() + 1e-8)

optimiser = Adam(model.parameters(), dict(lr=0.1, betas=(0.9, 0.99), eps=1e-8))"""
    return {OPTIMISER: source}


MISTAKES = [
    ("BATCH-1", "input-not-shifted", {SHIFT: "logits.flatten(0, 1), labels.flatten()"}),
    (
        "BATCH-1",
        "labels-shifted-twice",
        {":-1].flatten": ":-2].flatten", "labels[:, 1:": "labels[:, 2:"},
    ),
    (
        "BATCH-1",
        "labels-shifted-back",
        {SHIFT: "logits[:, 1:].flatten(0, 1), labels[:, :-1].flatten()"},
    ),
    (
        "BATCH-1",
        "labels-transposed",
        {SHIFT: "logits.flatten(0, 1), F.pad(labels[:, 1:], (0, 1), value=-100).T.flatten()"},
    ),
    ("BATCH-2", "causality-missing", {VISIBLE: "real[:, None, None, :]", **TRAINING_ONLY}),
    ("BATCH-2", "causal-off-by-one", {"tril(keys - queries)": "tril(1)", **TRAINING_ONLY}),
    ("BATCH-2", "causal-reversed", {"tril(keys - queries)": "triu()", **TRAINING_ONLY}),
    (
        "BATCH-3",
        "attends-across-batch",
        {"self.norm(x))\n\n\ndef": "self.norm(x + x.mean(0)))\n\n\ndef", **TRAINING_ONLY},
    ),
    ("BATCH-4", "padding-seen", {**LEFT_PADDED, VISIBLE: "causal"}),
    (
        "BATCH-4",
        "padding-seen",
        {**CLASSIFIER, "self.head(self.norm(x))": "self.head(self.norm(x).mean(1))"},
    ),
    ("BATCH-4", "mask-inverted", {**MASKED_LANGUAGE, VISIBLE: "~real[:, None, None, :]"}),
    ("BATCH-5", "padding-trained", {LABELS: "ids", "/ count": "/ 104"}),
    ("BATCH-6", "end-token-untrained", {**END_PADS, LABELS: "ids.masked_fill(ids == END, -100)"}),
    (
        "BATCH-6",
        "end-token-untrained",
        {
            **END_PADS,
            **RAGGED,
            LABELS: "ids.masked_fill(ids == END, -100)",
            "logits = model(ids, real)": "logits = model(ids)",
        },
    ),
    ("BATCH-1", "input-not-shifted", {**FUSED, SHIFT: "logits.flatten(0, 1), labels.flatten()"}),
    ("BATCH-2", "causality-missing", {**CHECKPOINTS, VISIBLE: "real[:, None, None, :]"}),
    ("BATCH-2", "causality-missing", {**ADAPTERS, VISIBLE: "real[:, None, None, :]"}),
    ("BATCH-7", "packing-leaks", PACKED),
    ("OBJ-1", "softmax-before-loss", {"entropy(logits,": "entropy(logits.softmax(-1),"}),
    (
        "OBJ-1",
        "softmax-before-loss",
        {**CLASSIFIER, "entropy(logits,": "entropy(logits.softmax(-1),"},
    ),
    ("OBJ-1", "log-softmax-missing", {"cross_entropy(logits,": "nll_loss(logits,"}),
    ("OBJ-1", "log-softmax-missing", {"cross_entropy(logits,": "nll_loss(logits.softmax(-1),"}),
    ("OBJ-1", "loss-of-another-form", {"cross_entropy(logits,": "nll_loss(logits.log_softmax(0),"}),
    ("OBJ-1", "loss-negated", {"/ count": "/ -count"}),
    ("OBJ-2", "mean-of-means", {"/ count": "/ real[:, 1:].sum() / 2"}),
    ("OBJ-2", "passes-unequal", {"/ count": "/ count / (1 + (ids is passes[0][0]))"}),
    ("OBJ-2", "padding-counted", {"/ count": "/ ids[:, 1:].numel() / 2"}),
    ("OBJ-2", "mean-of-means", {**FUSED, "/ count": "/ real[:, 1:].sum() / 2"}),
    (
        "UPD-1",
        "gradient-cut",
        {**CHECKPOINTS, **ADAPTERS, "\ntrain()": "\nmodel.norm.requires_grad_()\ntrain()"},
    ),
    ("UPD-1", "gradient-cut", {"self.places(positions)": "self.places(positions).detach()"}),
    (
        "UPD-2",
        "parameter-unregistered",
        {"nn.ModuleList([Layer(), Layer()])": "[Layer(), Layer()]", "(0.1)": "(0)"},
    ),
    (
        "UPD-2",
        "parameter-left-out",
        {"AdamW(model.parameters()": "AdamW(model.layers.parameters()"},
    ),
    ("UPD-3", "gradients-not-cleared", {CLEAR: ""}),
    ("UPD-3", "gradients-not-cleared", {**by_hand("-"), CLEAR: ""}),
    ("UPD-3", "gradients-cleared-early", {STEP: CLEAR + THEN + STEP}),
    ("UPD-3", "gradients-cleared-early", {BACKWARD: CLEAR + THEN_IN_PASS + BACKWARD}),
    ("UPD-3", "never-stepped", {STEP: ""}),
    ("UPD-3", "step-without-gradients", {BACKWARD: ""}),
    ("UPD-4", "clipping-idle", {CLIP: "", STEP: STEP + THEN + CLIP}),
    ("UPD-4", "clipping-idle", {CLIP: CLIP.replace("model.parameters()", "[]")}),
    ("UPD-4", "clipped-before-unscaling", SCALED),
    ("UPD-4", "clipped-each-pass", {BACKWARD: BACKWARD + THEN_IN_PASS + CLIP}),
    (
        "UPD-5",
        "stepped-twice",
        {"AdamW(model.parameters()": "AdamW([model.head.weight, *model.parameters()]"},
    ),
    ("UPD-5", "optimiser-made-anew", {STEP: "torch.optim.AdamW(model.parameters()).step()"}),
    ("UPD-5", "step-uphill", by_hand("+")),
    ("UPD-5", "adam-uncorrected", own_adam("m", "v")),
    ("UPD-5", "step-of-another-form", own_adam("m / (1 - 0.9**t)", "v / (1 - 0.9**t)")),
    ("UPD-5", "not-finite", {CLIP: "model.norm.bias.grad[0] = math.inf", **TRAINING_ONLY}),
    (
        "UPD-6",
        "rate-multiplied",
        {"optimiser, share_of_peak": "optimiser, lambda n: 0.01 * share_of_peak(n)"},
    ),
    ("UPD-6", "decay-clock-wrong", {"(step - 100) / 400": "step / 500"}),
    ("UPD-6", "decay-clock-wrong", {"(step - 100) / 400": "step / 500", **RATE_BY_HAND}),
    ("UPD-6", "scheduler-not-stepped", {"scheduler.step()": ""}),
    (
        "UPD-6",
        "scheduler-stepped-each-pass",
        {"scheduler.step()": "", BACKWARD: f"{BACKWARD}; scheduler.step()"},
    ),
    (
        "UPD-7",
        "tying-lost",
        {"weight = self.tokens.weight": "weight.data.copy_(self.tokens.weight)"},
    ),
    ("MODE-1", "training-mode-not-set", {"    model.train()": ""}),
    ("MODE-1", "training-mode-not-set", {"    model.train()": "", "Model()": "Model().eval()"}),
    (
        "MODE-1",
        "dropout-switched-off",
        {"        mixed =": f"        self.drop.p *= self.training{THEN}mixed ="},
    ),
    (
        "MODE-1",
        "dropout-switched-off",
        {
            "        mixed =": f"        self.drop.p *= self.training{THEN}mixed =",
            "\ntrain()": "\nvalidate()\ntrain()",
        },
    ),
    ("MODE-2", "evaluation-mode-not-set", {"    model.eval()": ""}),
    ("MODE-2", "evaluation-mode-not-set", {"model.eval()  # For decoding.": ""}),
    ("STEP-1", "decoding-differs", {"positions[:, -1:] + 1": "positions[:, -1:]"}),
    ("STEP-1", "decoding-differs", {**HEAD_APART, "positions[:, -1:] + 1": "positions[:, -1:]"}),
    (
        "STEP-1",
        "decoding-differs",
        {**HALF, 'torch.cat([cache["v"], v], 2)': 'torch.cat([cache["v"], v], 2) * 0.8'},
    ),
    ("STEP-1", "decoding-differs", {"tril(keys - queries)": "tril()"}),
    ("STEP-1", "prefill-unmasked", {VISIBLE: "(causal | bool(caches)) & real[:, None, None, :]"}),
    ("STEP-2", "padding-changes-prompt", {VISIBLE: "causal"}),
    (
        "STEP-2",
        "padding-changes-prompt",
        {"(real.cumsum(1) - 1).clamp(min=0)": "torch.arange(14).expand(4, 14)"},
    ),
    ("STEP-3", "padding-chooses", {'batch("left")': "batch()"}),
    ("STEP-3", "wrong-position-chooses", {"caches)[:, -1]": "caches)[:, 0]"}),
    (
        "STEP-3",
        "wrong-position-chooses",
        {"self.head(self.norm(x))": "self.head(self.norm(x)[:, :1] if caches else self.norm(x))"},
    ),
    ("STEP-4", "cache-not-reordered", {"x[parents]": "x"}),
    *(("STEP-5", "top-p-drops-crossing", {**SHORT_NUCLEUS, **way}) for way in ({}, RACE, GUMBEL)),
    ("STEP-6", "decoding-unmasked", {**UNCACHED, **UNMASKED_ALONE}),
    (
        "STEP-5",
        "draw-misplaced",
        {"order.gather(1, torch.multinomial(kept, 1))": "torch.multinomial(kept, 1)"},
    ),
    (
        "STEP-5",
        "draw-skewed",
        {"(logits / 0.8).softmax(-1)": "(logits / 0.8).sigmoid().pow(4).div(4)"},
    ),
    ("STEP-5", "sampled-softmax-twice", {"(logits / 0.8)": "logits.softmax(-1)", "< 0.9": "< 2"}),
    (
        "STEP-5",
        "temperature-misapplied",
        {"(logits / 0.8).softmax(-1)": "(logits.softmax(-1) / 0.8)", "< 0.9": "< 2"},
    ),
]

LEGITIMATE = {
    "left padding": LEFT_PADDED,
    "the end token pads": END_PADS,
    "unmasked right padding": {VISIBLE: "causal"},
    "a masked prompt": {LABELS: "ids.masked_fill(~real | (torch.arange(14) < 3), -100)"},
    "a prefix that sees ahead": {
        LABELS: "ids.masked_fill(~real | (torch.arange(14) < 3), -100)",
        VISIBLE: "(causal | (torch.arange(keys) < 3)) & real[:, None, None, :]",
        **TRAINING_ONLY,
    },
    "packed and masked": {
        **PACKED,
        VISIBLE: f"{VISIBLE} & (torch.arange(14) // 5 == torch.arange(14)[:, None] // 5)",
    },
    "masked language": MASKED_LANGUAGE,
    "classification": CLASSIFIER,
    "regression": {**CLASSIFIER, LOSS: "F.mse_loss(logits[:, 0], labels.float())"},
    "smoothing": {'reduction="sum"': 'reduction="sum", label_smoothing=0.1'},
    "a loss by hand": {
        LOSS: "-(logits.softmax(-1)[range(len(labels)), labels.relu()].log() * (labels >= 0)).sum()"
    },
    "capped logits": {"entropy(logits,": "entropy(2 * (logits / 2).tanh(),"},
    "a z-loss": {LOSS: f"{LOSS} + 1e-3 * logits.logsumexp(-1).square().sum()"},
    "distillation beside it": {LOSS: f"{LOSS} + F.mse_loss(logits, torch.randn_like(logits)) * 30"},
    "a head that starts at zero": {
        "self.head.weight = self.tokens.weight": "nn.init.zeros_(self.head.weight)"
    },
    "an unused head": {"self.layers =": f"self.pooler = nn.Linear(WIDTH, 2){THEN}self.layers ="},
    "frozen layers": {
        OPTIMISER: f"model.requires_grad_(False).layers[1].requires_grad_()\n{OPTIMISER}"
    },
    "no dropout": {"(0.1)": "(0)", "model.eval()": "pass"},
    "bfloat16": {
        "\ntrain()": '\ntorch.autocast("cpu", cache_enabled=False)(train)()',
    },
    "a loss scale": {**SCALED, CLIP: f"scaler.unscale_(optimiser){THEN}{CLIP}"},
    "a fused optimiser": {**SCALED, CLIP: "", "0.01)": "0.01, fused=True)"},
    "checkpoints": {
        LAYER: "torch.utils.checkpoint.checkpoint(layer, x, visible, cache, use_reentrant=False)"
    },
    "reentrant checkpoints": CHECKPOINTS,
    "adapters": ADAPTERS,
    "a fused loss": FUSED,
    "a loss in chunks": {
        "self.head(self.norm(x))": "self.norm(x)",
        LOSS: 'sum(F.cross_entropy(model.head(x), y, reduction="sum")'
        " for x, y in zip(logits.chunk(4), labels.chunk(4)))",
    },
    "a teacher": {
        OPTIMISER: f"teacher = Model().eval()\n{OPTIMISER}",
        LOSS: f"{LOSS} + F.mse_loss(logits, teacher(ids)[:, 1:].flatten(0, 1).detach())",
    },
    "preferences": {"/ count": "/ count * (1 if ids is passes[0][0] else -1)"},
    "ragged batches with no end token": {**RAGGED, ", END])": "])"},
    "sorted batches": {
        **MASKED_LANGUAGE,
        "[12, *torch.randint(3, 10, (3,)).tolist()]": "[12] * 4 + [11] * 8",
    },
    "a rate by hand": RATE_BY_HAND,
    "a warm-up that overshoots by a step": {
        "step < 100": "step <= 100",
        "(step - 100)": "(step - 101)",
    },
    "a run that ends in its warm-up": {"(1 + math.cos(math.pi * (step - 100) / 400)) / 2": "0"},
    "a tracer of its own": {OPTIMISER: f"torch.fx.symbolic_trace(nn.Embedding(4, 4))\n{OPTIMISER}"},
    "compiled": {"Model()": "torch.compile(Model())"},
    "updates by hand": by_hand("-"),
    "an Adam by hand": own_adam("m / (1 - 0.9**t)", "v / (1 - 0.99**t)"),
    "another optimiser": {"AdamW": "RAdam"},
    "two optimisers": {
        OPTIMISER: "optimiser = torch.optim.AdamW(model.layers.parameters(), 0.01)\n"
        "rest = [model.tokens.weight, model.places.weight, *model.norm.parameters()]\n"
        "other = torch.optim.SGD(rest, 0.1)",
        CLEAR: f"other.step(){THEN}model.zero_grad(set_to_none=False)",
    },
}

LEGITIMATE_DECODING = {
    "as it is": {},
    "no cache": UNCACHED,
    "bfloat16": HALF,
    "autocast": {"\nsample()": '\ntorch.autocast("cpu")(sample)()'},
    "a head that is called apart": HEAD_APART,
    "a race": RACE,
    "the Gumbel trick": GUMBEL,
    "top-k": {NUCLEUS: "(torch.arange(VOCABULARY) < 5)"},
    "min-p": {NUCLEUS: "(ranked > 0.1 * ranked[:, :1])"},
}
