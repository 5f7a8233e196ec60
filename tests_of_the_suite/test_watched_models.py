"""`watch` finds the model by itself, however the script calls it, and verifies its layers."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from script_edits import DECODING_ONLY, TRAINING_ONLY, edited
from transformer_conformance import watch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
VOCABULARY, WIDTH = 40, 16
HEADS_RESHAPED = {"mixed.transpose(1, 2).flatten(2)": "mixed.reshape(x.shape)"}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def trained(model, logits_of):
    optimiser = torch.optim.Adam(model.parameters())

    def train():
        for source, target in torch.randint(4, VOCABULARY, (2, 2, 3, 12)):
            logits = logits_of(source, target[:, :-1])
            functional.cross_entropy(logits.flatten(0, 1), target[:, 1:].flatten()).backward()
            optimiser.step()
            optimiser.zero_grad()

    return watch(train)


def passed(report):
    checks = (check for part in report.components for check in part.checks)
    return {check.requirement for check in checks if check.status == "passed"}


@pytest.mark.parametrize("part", [TRAINING_ONLY, DECODING_ONLY], ids=["training", "decoding"])
def test_a_mistake_in_the_layers_is_found(part):
    report = watch(lambda: exec(edited(HEADS_RESHAPED | part), {}))
    model = report.components[0]
    assert (model.name, model.verdict) == ("Model", "fails"), str(report)


def test_verifying_the_layers_changes_nothing():
    source, ours, theirs = edited({"\nsearch()": "\nmodel.train()"}), {}, {}
    report = watch(lambda: exec(source, ours))
    state = torch.get_rng_state()
    exec(source, theirs)
    assert (report.exit_code, report.components[0].name) == (0, "Model"), str(report)
    assert torch.equal(state, torch.get_rng_state())
    assert ours["model"].training
    torch.testing.assert_close(
        ours["model"].state_dict(), theirs["model"].state_dict(), rtol=0, atol=0
    )


class InParts(nn.Module):
    """It has no forward."""

    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(64, WIDTH)
        self.stacks = nn.Transformer(WIDTH, 2, 1, 1, 32, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def embed(self, ids):
        return self.tokens(ids) + self.places(torch.arange(ids.shape[1]))

    def encode(self, source):
        return self.stacks.encoder(self.embed(source))

    def decode(self, target, memory):
        mask = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        return self.stacks.decoder(self.embed(target), memory, mask)


def test_a_model_that_is_called_in_parts_is_verified_whole():
    model = InParts()
    report = trained(model, lambda x, y: model.head(model.decode(y, model.encode(x))))
    size = sum(parameter.numel() for parameter in model.parameters())
    assert report.exit_code == 0, str(report)
    assert f"{size:,} of {size:,} parameters" in str(report)


def test_a_recurrent_model_is_judged_on_its_script_alone():
    model = nn.ModuleList(
        [nn.Embedding(VOCABULARY, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, VOCABULARY)]
    )
    report = trained(model, lambda _, y: model[2](model[1](model[0](y))[0]))
    assert report.exit_code == 0, str(report)
    assert {"BATCH-1", "BATCH-2", "OBJ-1", "UPD-5"} <= passed(report)
    assert "it is recurrent" in str(report)


def test_attention_outside_any_module_is_no_pass():
    table = nn.ParameterList([torch.randn(VOCABULARY, WIDTH)])

    def logits_of(_, ids):
        x = table[0][ids]
        return functional.scaled_dot_product_attention(x, x, x, is_causal=True) @ table[0].T

    report = trained(table, logits_of)
    assert report.exit_code == 2, str(report)
    assert "no call of a module holds them" in str(report)


def llama():
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=2, pad_token_id=0, eos_token_id=None, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


def test_the_example_in_the_docs(examples):
    names = {"model": llama(), "prompt": torch.randint(4, VOCABULARY, (1, 9))}
    exec(examples("docs/watching.md", "python")[0], names)
    assert "STEP-1" in passed(names["report"])


def test_beams_of_transformers_on_padded_prompts():
    model, ids = llama(), torch.randint(4, VOCABULARY, (2, 9))
    ids[0, :4] = 0
    options = {"attention_mask": ids.ne(0).long(), "num_beams": 2, "max_new_tokens": 4}
    report = watch(lambda: model.generate(ids, **options))
    assert report.exit_code == 0, str(report)
    assert {"STEP-1", "STEP-2", "STEP-3", "STEP-4", "ROT-1"} <= passed(report)


def test_speculative_decoding_may_choose_at_an_earlier_position():
    model, draft, ids = llama(), llama(), torch.randint(4, VOCABULARY, (1, 9))
    report = watch(lambda: model.generate(ids, assistant_model=draft, max_new_tokens=6))
    assert report.exit_code == 0, str(report)
