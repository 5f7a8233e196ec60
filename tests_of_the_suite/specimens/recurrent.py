"""Correct parts of recurrent models, in the styles in which they are usually written."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class LSTMCell(nn.Module):
    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.gates = nn.Linear(hidden_size + input_size, 4 * hidden_size)

    def forward(self, x, state):
        h, c = state
        forget, write, show, candidate = self.gates(torch.cat([h, x], 1)).chunk(4, 1)
        new = forget.sigmoid() * c + write.sigmoid() * candidate.tanh()
        return show.sigmoid() * new.tanh(), new


class GRUCell(nn.Module):
    def __init__(self, n_in, n_hidden):
        super().__init__()
        self.xz, self.xr, self.xn = (nn.Parameter(torch.randn(n_in, n_hidden)) for _ in "zrn")
        self.hz, self.hr, self.hn = (nn.Linear(n_hidden, n_hidden, bias=False) for _ in "zrn")

    def forward(self, x, h):
        z, r = (x @ self.xz + self.hz(h)).sigmoid(), (x @ self.xr + self.hr(h)).sigmoid()
        return (1 - z) * h + z * (x @ self.xn + self.hn(r * h)).tanh()


class Encoder(nn.Module):
    def __init__(self, vocab_size, emb_dim, hidden_size, num_layers):
        super().__init__()
        self.lookup = nn.Embedding(vocab_size, emb_dim)
        self.rnn = nn.LSTM(emb_dim, hidden_size, num_layers, bidirectional=True)
        self.bridge = nn.Linear(2 * hidden_size, hidden_size)

    def forward(self, src, src_len):
        packed, (last, _) = self.rnn(pack_padded_sequence(self.lookup(src), src_len))
        outputs = pad_packed_sequence(packed)[0]
        return outputs, self.bridge(torch.cat([last[-2], last[-1]], 1))


class BiLSTM(nn.Module):
    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.right_to_left = nn.LSTM(input_size, hidden_size, batch_first=True)
        self.ahead = nn.LSTM(input_size, hidden_size, batch_first=True)

    def forward(self, x, lengths):
        def flip(batch):
            rows = zip(batch, lengths, strict=True)
            return torch.stack([torch.cat([row[:n].flip(0), row[n:]]) for row, n in rows])

        return torch.cat([self.ahead(x)[0], flip(self.right_to_left(flip(x))[0])], -1)


class BahdanauAttention(nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.mix = nn.Linear(3 * hidden_size, hidden_size)
        self.v = nn.Parameter(torch.randn(hidden_size))

    def forward(self, encoder_outputs, hidden, pad_mask=None):
        repeated = hidden.expand(len(encoder_outputs), -1, -1)
        energy = torch.tanh(self.mix(torch.cat([encoder_outputs, repeated], 2))) @ self.v
        if pad_mask is not None:
            energy = energy.masked_fill(pad_mask, -torch.inf)
        return energy.softmax(dim=0)


class Attn(nn.Module):
    def __init__(self, method, hidden_size):
        super().__init__()
        self.method = method
        if method == "general":
            self.left = nn.Linear(hidden_size, hidden_size)
        elif method == "mlp":
            self.left, self.right = (nn.Linear(hidden_size, hidden_size, False) for _ in range(2))
            self.down = nn.Linear(hidden_size, 1)
        else:
            assert method == "dot"
        self.out = nn.Linear(2 * hidden_size, hidden_size, bias=False)

    def forward(self, h_t, h_s, lengths):
        if self.method == "mlp":
            scores = self.down((self.left(h_t) + self.right(h_s)).tanh()).mT
        else:
            scores = (self.left(h_t) if self.method == "general" else h_t) @ h_s.mT
        hidden = torch.arange(h_s.size(1)) >= lengths[:, None, None]
        align = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        return torch.tanh(self.out(torch.cat([h_t, align @ h_s], -1))), align


class LuongLocalAttention(nn.Module):
    def __init__(self, hidden_size, window_size):
        super().__init__()
        self.D = window_size
        self.W_a, self.W_p = (nn.Linear(hidden_size, hidden_size, bias=False) for _ in range(2))
        self.v_p = nn.Linear(hidden_size, 1, bias=False)

    def forward(self, query, keys, mask):
        p = mask.sum(1, keepdim=True) * self.v_p(self.W_p(query).tanh()).float().sigmoid()
        distance = torch.arange(keys.size(1)) - p
        near = mask & (distance.abs() <= self.D)
        scores = torch.einsum("bd,bsd->bs", query, self.W_a(keys))
        align = scores.masked_fill(~near, -torch.inf).softmax(dim=1)
        bell = torch.exp(-(distance**2) / (2 * (self.D / 2) ** 2))
        weights = align * bell.to(align.dtype)
        return torch.einsum("bs,bsd->bd", weights, keys), weights


class BahdanauDecoder(nn.Module):
    def __init__(self, vocab_size, hidden_size):
        super().__init__()
        self.lookup = nn.Embedding(vocab_size, hidden_size)
        self.attention = BahdanauAttention(hidden_size)
        self.gru = nn.GRU(3 * hidden_size, hidden_size)
        self.out = nn.Linear(hidden_size, vocab_size)

    def forward(self, token, hidden, encoder_outputs):
        def context(state):
            return (self.attention(encoder_outputs, state)[..., None] * encoder_outputs).sum(
                0, True
            )

        output, new = self.gru(torch.cat([self.lookup(token), context(hidden)], 2), hidden)
        return self.out(output), new


class LuongDecoder(nn.Module):
    def __init__(self, vocab_size, hidden_size):
        super().__init__()
        self.lookup = nn.Embedding(vocab_size, hidden_size)
        self.cell = nn.LSTMCell(hidden_size, hidden_size)
        self.attention = LuongLocalAttention(hidden_size, 10)
        self.out = nn.Linear(2 * hidden_size, vocab_size)

    def forward(self, token, state, memory):
        h, c = self.cell(self.lookup(token), state)
        context, _ = self.attention(h, memory, torch.ones(memory.shape[:2], dtype=torch.bool))
        return self.out(torch.cat([context, h], 1)), (h, c)
