"""Code with no adapter is called as it should be. Binding neither invents nor hides a fault."""

from functools import partial
from pathlib import Path

import pytest

from plants import PAPER, SPECIMENS
from transformer_conformance import verify
from transformer_conformance.checks import COMPONENTS
from transformer_spec import InputError

FORMULAS = [c.requirement for part in COMPONENTS.values() for c in part.checks if c.is_formula]
TORCH = "import math\nimport torch\nfrom torch import nn\nfrom torch.nn import functional as F\n"


@pytest.fixture
def examine(tmp_path):
    def run(text, name, **options):
        (path := Path(tmp_path, "model.py")).write_text(TORCH + text)
        options = {"profile": "quick", "dtypes": ["float32"], **options}
        (report,) = verify(f"{path}:{name}", **options).components
        return report

    return run


def faults(report):
    return {name for finding in report.findings if finding.cause for name in finding.cause.faults}


def test_every_component_of_a_plain_file_conforms():
    report = verify(SPECIMENS / "paper.py", profile="quick")
    assert (report.verdict, len(report.components)) == ("conforms", 14), str(report)


@pytest.mark.parametrize(
    ("name", "inferred", "variants"),
    [
        ("attention_styles.py:fused_attention", "batch, heads, length", {}),
        ("attention_styles.py:tiled_attention", "true hides (batch, 1, queries, keys)", {}),
        ("attention_styles.py:Exp2Attention", "batch, length, heads; mask: added", {}),
        ("attention_styles.py:EinsumMultiHeadAttention", "v=c, k=a, q=b, o=d", {}),
        ("attention_styles.py:Head", "k=key, q=query", {"output_projection": "elsewhere"}),
        (
            "attention_styles.py:PerHeadAttention",
            "(head, role, feature)",
            {"causality": "built_in"},
        ),
        ("attention_styles.py:SequenceFirstAttention", "sequence first", {}),
        ("attention_styles.py:ConvolutionalAttention", "lengths (batch)", {}),
        (
            "attention_styles.py:InterleavedAttention",
            "(role, feature, head)",
            {"wrapping": "residual_and_norm"},
        ),
        ("numpy_styles.py:multi_head_attention", "unbatched; mask: true hides", {}),
        ("numpy_styles.py:EncoderBlock", "unbatched", {"norm_eps": 1e-5}),
        ("numpy_styles.py:feed_forward", "W1=weight w_1", {}),
        ("numpy_styles.py:positional_encoding", "returns the table", {}),
        ("numpy_styles.py:look_ahead_mask", "true hides", {}),
        (
            "model_styles.py:Seq2SeqTransformer",
            "sequence first",
            {"output_form": "log_probabilities"},
        ),
        ("model_styles.py:GPT", "n_layer=6, n_head=3, n_embd=192", {"stacks": "decoder_only"}),
        ("model_styles.py:BertEncoder", "segment_ids: zeros", {"stacks": "encoder_only"}),
    ],
)
def test_a_style_is_inferred_and_matches_the_reference(name, inferred, variants):
    (report,) = verify(f"{SPECIMENS / name}", profile="quick", checks=FORMULAS).components
    assert report.verdict in ("conforms", "variant"), report
    assert inferred in " ".join(map(str, report.conventions.values()))
    assert variants.items() <= report.variants.items()


FUSED = """
class Attention(nn.Module):
    def __init__(self, d_model, {heads}):
        super().__init__()
        self.n, self.qkv = n, nn.Linear(d_model, 3 * d_model)
        self.out = nn.Linear(d_model, d_model)
        {extra}

    def forward(self, x, mask=None):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.n, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / math.sqrt(q.size(-1)) {bias}
        if mask is not None:
            scores = scores.masked_fill(~mask[:, None], {fill})
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
"""


def fused(heads="num_heads", extra="", bias="", fill="-math.inf"):
    first = f"n = {heads.partition('=')[0]}\n        self.n,"
    return FUSED.format(heads=heads, extra=extra, bias=bias, fill=fill).replace("self.n,", first, 1)


def test_a_fault_in_no_catalogue_differs_behind_a_fused_projection(examine):
    report = examine(fused(bias="* 1.01"), "Attention", checks=["MHA-1"])
    assert (report.verdict, faults(report)) == ("differs", set())


def test_a_number_of_heads_that_cannot_be_set_is_found(examine):
    text = fused().replace(", num_heads)", ")").replace("= num_heads", "= 4")
    assert examine(text, "Attention", checks=["GEN-1", "MHA-1"]).verdict == "variant"


def test_weights_that_are_not_the_specs_leave_the_laws(examine):
    more = {"extra": "self.warmth = nn.Parameter(torch.ones(n, 1, 1))", "bias": "* self.warmth"}
    examine = partial(examine, components=["multi_head_attention"])
    report = examine(fused(**more), "Attention")
    assert (report.verdict, report.reason[:43]) == (
        "unverified",
        "only the laws that need no weights ran: war",
    )
    ran = {check.requirement for check in report.checks if check.status == "passed"}
    assert ran >= {"GEN-5", "GEN-6", "GEN-8", "MSK-2", "MSK-3", "MSK-4"}
    cut = examine(fused(**more).replace("scores.softmax", "scores.detach().softmax"), "Attention")
    assert "no gradient reaches warmth" in [finding.message for finding in cut.findings]
    leaky = examine(fused(**more, fill="-1"), "Attention")
    assert (leaky.verdict, leaky.findings[0].requirement) == ("fails", "MSK-2")


def test_what_goes_beyond_the_paper_is_not_called_wrong(examine):
    text = fused(bias="+ alibi(x.size(1))") + "def alibi(n):\n    return torch.arange(n) / 4"
    report = examine(text, "Attention")
    assert [(f.verdict, f.accept) for f in report.findings] == [
        ("differs", "--expect score_bias=other")
    ]


def test_an_unknown_argument_gets_the_line_that_settles_it(examine):
    text = fused(heads="num_heads, flavour", extra="assert flavour == 'plain'").replace(
        ", flavour\n", "\n"
    )
    report = examine(text, "Attention")
    assert (report.verdict, 'Attention.arguments.flavour = "ROLE"' in report.reason) == (
        "unverified",
        True,
    )
    pin = {"Attention": {"arguments": {"flavour": "plain"}}}
    assert examine(text, "Attention", bind=pin, checks=["MHA-1"]).verdict == "variant"


def test_pins_overrule_inference(examine):
    text, options = fused().replace("Attention", "Mixer"), {"checks": ["MHA-1"]}
    pin = {"component": "multi_head_attention"}
    assert examine(text, "Mixer", bind={"Mixer": pin}, **options).verdict == "variant"
    for wrong in (
        {"layout": "sequence first"},
        {"masks": {"mask": "true hides (batch, queries, keys)"}},
    ):
        assert examine(text, "Mixer", bind={"Mixer": pin | wrong}, **options).verdict in (
            "fails",
            "differs",
            "unverified",
        )


@pytest.mark.parametrize(
    ("pin", "cause"),
    [
        ({"layout": "upside down"}, "layout is one of"),
        ({"component": "lstm"}, "component is one of"),
        ({"mask": {}}, "a table of any of"),
        ({"masks": {"m": "true"}}, "ENCODING"),
        ({"weights": {"a": "z"}}, "q, k or v"),
        ({"arguments": 3}, "is a table"),
    ],
)
def test_a_bad_pin_is_refused(pin, cause):
    with pytest.raises(InputError, match=cause):
        verify(SPECIMENS / "paper.py", bind={"LayerNorm": pin})


def test_a_bare_lookup_is_right_only_if_its_caller_scales(examine):
    bare = PAPER.replace(" * self.d_model**0.5", "")
    assert faults(examine(bare, "Embedding")) == {"gain-missing"}
    scaled = bare.replace(
        "self.embedding(tokens)", "self.embedding(tokens) * self.embedding.d_model**0.5"
    )
    assert examine(scaled, "Embedding").variants == {"embedding_gain": "caller"}


@pytest.mark.parametrize(
    ("body", "wrapping"),
    [
        ("self.norm(x + self.net(x))", {"wrapping": "residual_and_norm"}),
        ("self.net(self.norm(x))", {"wrapping": "norm_only"}),
        ("x + self.net(x)", {"wrapping": "residual_only"}),
        ("F.layer_norm(x + self.net(x), x.shape[-1:])", {"norm_gain": "absent"}),
    ],
)
def test_a_sublayer_may_bring_its_wrapping(examine, body, wrapping):
    text = f"""
class FFN(nn.Module):
    def __init__(self, dim, hidden):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(dim, hidden), nn.ReLU(), nn.Linear(hidden, dim))
        self.norm = nn.LayerNorm(dim)

    def forward(self, x):
        return {body}
"""
    report = examine(text, "FFN")
    assert (report.verdict, wrapping.items() <= report.variants.items()) == ("variant", True)


RATE = "self.d ** -0.5 * min(step ** -0.5, step * self.w ** -1.5)"


@pytest.mark.parametrize(
    ("text", "found"),
    [
        (
            f"""
class NoamOpt:
    def __init__(self, model_size, warmup, optimizer):
        self.d, self.w, self.optimizer, self.n = model_size, warmup, optimizer, 0

    def step(self):
        self.n = step = self.n + 1
        self.optimizer.param_groups[0]["lr"] = {RATE}
        self.optimizer.step()
""",
            set(),
        ),
        *(
            (
                f"""
class NoamOpt(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, d_model, warmup_steps):
        self.d, self.w = d_model, warmup_steps
        super().__init__(optimizer)

    def get_lr(self):
        step = {step}
        return [{RATE}]
""",
                found,
            )
            for step, found in (
                ("self.last_epoch + 1", set()),
                ("max(1, self.last_epoch)", {"step-off-by-one"}),
            )
        ),
    ],
)
def test_a_schedule_is_judged_by_the_rates_that_updates_use(examine, text, found):
    report = examine(text, "NoamOpt")
    assert (report.verdict, faults(report)) == ("fails" if found else "conforms", found)


def test_a_loss_on_flat_log_probabilities(examine):
    text = """
class LabelSmoothing(nn.Module):
    def __init__(self, size, padding_idx, smoothing):
        super().__init__()
        assert smoothing > 0
        self.size, self.pad, self.eps = size, padding_idx, smoothing

    def forward(self, x, target):
        q = torch.full_like(x, self.eps / (self.size - 1)).scatter(1, target[:, None], 1 - self.eps)
        return F.kl_div(x, q * (target != self.pad)[:, None], reduction="sum")
"""
    variants = {"smoothing_spread": "V-1", "loss_form": "kl", "loss_reduction": "sum"}
    report = examine(text, "LabelSmoothing")
    assert (report.verdict, report.variants) == ("variant", variants)


SEARCH = """
def beam_search(model, src, vocab, beam_size, max_len):
    memory, end = model.encoder(src), vocab.stoi["<eos>"]
    ids, scores = torch.tensor([[vocab.stoi["<sos>"]]]), torch.zeros(1)
    for _ in range(max_len - 1):
        log_p = model.out(model.decoder(ids, memory))[:, -1].log_softmax(-1)
        done = (ids == end).any(1)
        {freeze}
        scores, best = (scores[:, None] + log_p).flatten().topk(beam_size)
        ids = torch.cat([ids[best // log_p.size(1)], (best % log_p.size(1))[:, None]], 1)
        if (ids == end).any(1).all():
            break
    return ids[0]
"""


def test_a_search_on_its_authors_model_runs_on_ours(examine):
    assert faults(examine(SEARCH.format(freeze=""), "beam_search")) == {"finished-extended"}
    freeze = "log_p[done] = -math.inf\n        log_p[done, end] = 0"
    report = examine(SEARCH.format(freeze=freeze), "beam_search")
    assert (report.verdict, report.findings) == ("unverified", [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "average_checkpoints",
            "def average_checkpoints(states):\n"
            "    return {k: torch.stack([s[k] for s in states]).mean(0) for k in states[0]}",
        ),
        ("Adam", "class Adam(torch.optim.Adam):\n    pass"),
        (
            "corpus_bleu",
            """
from collections import Counter
def corpus_bleu(references, hypotheses):
    def grams(corpus, n):
        starts = ((i, s, j) for i, s in enumerate(corpus) for j in range(len(s) - n + 1))
        return Counter((i, *s[j : j + n]) for i, s, j in starts)
    pairs = [(grams(hypotheses, n), grams(references, n)) for n in range(1, 5)]
    logs = [math.log((own & right).total() / own.total()) for own, right in pairs]
    ratio = sum(map(len, references)) / sum(map(len, hypotheses))
    return math.exp(sum(logs) / 4 + min(0, 1 - ratio))
""",
        ),
    ],
)
def test_the_small_components_are_bound(examine, name, text):
    report = examine(text, name, checks=FORMULAS)
    variants = {"weight_decay": "in_gradient"} if name == "Adam" else {}
    assert (report.findings, report.reason, report.variants) == ([], "", variants)


SPLIT = """
class SelfAttention(nn.Module):
    def __init__(self, hidden_size, num_attention_heads):
        super().__init__()
        self.n = num_attention_heads
        self.query, self.key, self.value = (nn.Linear(hidden_size, hidden_size) for _ in "qkv")

    def forward(self, x):
        parts = (f(x).unflatten(-1, (self.n, -1)) for f in (self.query, self.key, self.value))
        y = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in parts))
        return y.transpose(1, 2).flatten(2)
"""
JOINED = """
class Attention(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.inner = SelfAttention(dim, heads)
        self.dense = nn.Linear(dim, dim) if heads > 1 else nn.Identity()

    def forward(self, x):
        return self.dense(self.inner(x))
"""


def test_the_output_projection_may_be_the_callers_but_not_nobodys(examine):
    assert faults(examine(SPLIT, "SelfAttention")) == {"output-projection-missing"}
    assert examine(SPLIT + JOINED, "SelfAttention").variants["output_projection"] == "elsewhere"
    assert examine(SPLIT + JOINED, "Attention").verdict == "variant"


def test_a_model_may_drop_the_last_token_itself(examine):
    start = "        real = (source != PAD)"
    text = PAPER.replace(start, f"        target = target[:, :-1]\n{start}")
    assert examine(text, "Transformer", checks=["MOD-1"]).verdict == "conforms"


@pytest.mark.parametrize(("base", "found"), [(10000, set()), (1000, {"frequency-base"})])
def test_the_positions_inside_an_embedding_are_checked(examine, base, found):
    text = f"""
class InputEmbedding(nn.Module):
    def __init__(self, vocab_size, d_model):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, d_model)
        angles = torch.arange(99)[:, None] / {base} ** (torch.arange(0, d_model, 2) / d_model)
        self.table = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

    def forward(self, ids):
        return self.tokens(ids) + self.table[: ids.size(1)]
"""
    report = examine(text, "InputEmbedding", checks=["POS-1"])
    assert (report.verdict, faults(report)) == ("differs" if found else "conforms", found)


def test_running_on_one_sample_alone_is_no_convention(examine):
    report = examine(PAPER.replace("mask = mask.unsqueeze(1)", "pass"), "Transformer")
    assert [f.message for f in report.findings] == ["runs on a batch of 1, and not on a batch of 3"]


def test_a_table_that_is_cut_by_the_shape_of_the_ids_under_a_nested_configuration(examine):
    text = """
class PositionalEncoding(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        d = cfg.model.hidden_dim
        angles = torch.arange(cfg.data.max_len)[:, None] / 1e4 ** (torch.arange(0, d, 2) / d)
        self.table = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

    def forward(self, x):
        _, length = x.size()
        return self.table[:length]
"""
    assert examine(text, "PositionalEncoding", checks=["GEN-1", "POS-1"]).verdict == "conforms"


def test_a_sequence_first_table_that_starts_at_zero(examine):
    text = """
class PositionalEmbedding(nn.Module):
    def __init__(self, d_model, max_len):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(max_len, 1, d_model))

    def forward(self, x):
        return x + self.table[: len(x)]
"""
    assert examine(text, "PositionalEmbedding").variants == {"positions": "learned"}


def test_lazy_layers_take_their_shapes_first(examine):
    text = fused().replace("nn.Linear(d_model, ", "nn.LazyLinear(")
    assert examine(text, "Attention", checks=["GEN-7", "MHA-1"]).verdict == "variant"


def test_a_model_that_gives_nan_on_a_padded_target_fails(examine):
    text = PAPER.replace("~mask & alive", "~mask").replace(
        "memory, past, real", "memory, past & (target != PAD).unsqueeze(2), real"
    )
    assert examine(text, "Transformer").verdict == "fails"


def test_convolutions_and_a_norm_are_no_gate(examine):
    text = """
class FeedForward(nn.Module):
    def __init__(self, d_model, d_ff):
        super().__init__()
        self.up, self.down = nn.Conv1d(d_model, d_ff, 1), nn.Conv1d(d_ff, d_model, 1)
        self.norm = nn.LayerNorm(d_model, 1e-6)

    def forward(self, x):
        return self.norm(x + self.down(self.up(x.mT).relu()).mT)
"""
    report = examine(text, "FeedForward")
    assert (report.verdict, report.variants) == ("variant", {"wrapping": "residual_and_norm"})
