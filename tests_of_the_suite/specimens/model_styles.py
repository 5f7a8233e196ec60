"""Correct whole models: on PyTorch's own layers, as a GPT, and as a BERT."""

import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F


def sinusoid_table(max_len, d_model):
    angles = torch.arange(max_len)[:, None] * 1e-4 ** (torch.arange(d_model // 2) * 2 / d_model)
    return torch.cat([angles.sin(), angles.cos()], 1)


class Seq2SeqTransformer(nn.Module):
    """Sequence first. Its caller makes the masks, and it returns log-probabilities."""

    def __init__(self, num_layers, emb_size, nhead, src_vocab, tgt_vocab, dim_feedforward, dropout):
        super().__init__()
        sizes = emb_size, nhead, num_layers, num_layers, dim_feedforward, dropout
        self.transformer = nn.Transformer(*sizes)
        self.tgt_tokens = nn.Embedding(tgt_vocab, emb_size)
        self.src_tokens = nn.Embedding(src_vocab, emb_size)
        self.generator, self.dropout = nn.Linear(emb_size, tgt_vocab), nn.Dropout(dropout)
        self.register_buffer("table", sinusoid_table(100, emb_size)[:, None])

    def embed(self, tokens, ids):
        return self.dropout(tokens(ids) * math.sqrt(tokens.embedding_dim) + self.table[: len(ids)])

    def forward(self, src, trg, src_mask, tgt_mask, src_padding_mask, memory_key_padding_mask):
        target, source = self.embed(self.tgt_tokens, trg), self.embed(self.src_tokens, src)
        masks = src_mask, tgt_mask, None, src_padding_mask, None, memory_key_padding_mask
        return self.generator(self.transformer(source, target, *masks)).log_softmax(-1)


@dataclass
class GPTConfig:
    block_size: int = 1024
    vocab_size: int = 50257
    n_layer: int = 12
    n_head: int = 12
    n_embd: int = 768
    bias: bool = False


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        d, self.n_head = config.n_embd, config.n_head
        self.ln_2, self.ln_1 = (nn.LayerNorm(d, bias=config.bias) for _ in range(2))
        self.c_attn, self.c_proj = nn.Linear(d, 3 * d, config.bias), nn.Linear(d, d, config.bias)
        self.mlp = nn.Sequential(nn.Linear(d, 2 * d), nn.GELU("tanh"), nn.Linear(2 * d, d))

    def forward(self, x):
        k, q, v = (
            self.c_attn(self.ln_1(x)).unflatten(-1, (3, self.n_head, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.c_proj(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.block_size, config.n_embd)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.n_layer)))
        self.ln_f = nn.LayerNorm(config.n_embd)

    def forward(self, idx, targets=None):
        x = self.ln_f(self.blocks(self.wte(idx) + self.wpe(torch.arange(idx.size(1)))))
        logits = F.linear(x if targets is not None else x[:, -1:], self.wte.weight).flatten(0, 1)
        return logits, None if targets is None else F.cross_entropy(logits, targets.flatten())


class BertEncoder(nn.Module):
    """It pads with an id of its own, and has a norm and a table of segments at its input."""

    def __init__(self, vocab_size, hidden_size, num_attention_heads, depth, max_positions):
        super().__init__()
        self.words = nn.Embedding(vocab_size, hidden_size, 1)
        self.segments = nn.Embedding(2, hidden_size)
        self.positions = nn.Parameter(torch.randn(1, max_positions, hidden_size))
        self.norm = nn.LayerNorm(hidden_size)
        sizes = hidden_size, num_attention_heads, 3 * hidden_size, 0.0, "gelu"
        layers = (nn.TransformerEncoderLayer(*sizes, batch_first=True) for _ in range(depth))
        self.layers = nn.ModuleList(layers)

    def forward(self, input_ids, segment_ids):
        x = self.words(input_ids) + self.positions[:, : input_ids.size(1)]
        x = self.norm(x + self.segments(segment_ids))
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=input_ids == 1)
        return {"states": x}
