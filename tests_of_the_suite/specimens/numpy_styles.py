"""Correct NumPy code: functions that take their weights, and classes for one sequence."""

import numpy as np


def softmax(x, axis=-1):
    powers = np.exp(x - np.max(x, axis=axis, keepdims=True))
    return powers / powers.sum(axis=axis, keepdims=True)


def layer_norm(x, gamma, beta, eps=1e-5):
    centred = x - x.mean(-1, keepdims=True)
    return gamma * centred / np.sqrt(centred.var(-1, keepdims=True) + eps) + beta


def feed_forward(x, W1, b1, W2, b2):
    return np.maximum(0, x.dot(W1) + b1).dot(W2) + b2


def positional_encoding(seq_len, d_model):
    angles = np.arange(seq_len)[:, None] / 10000 ** (np.arange(d_model) // 2 * 2 / d_model)
    return np.where(np.arange(d_model) % 2, np.cos(angles), np.sin(angles))


def look_ahead_mask(size):
    return np.triu(np.ones((size, size)), 1)


def scaled_dot_product_attention(Q, K, V, mask=None):
    scores = Q @ K.T / Q.shape[1] ** 0.5
    if mask is not None:
        scores = scores + mask * -1e9
    return softmax(scores) @ V


def multi_head_attention(x, W_q, W_k, W_v, W_o, num_heads, mask=None):
    parts = (np.split(x @ w, num_heads, axis=1) for w in (W_q, W_k, W_v))
    heads = [scaled_dot_product_attention(*head, mask) for head in zip(*parts, strict=True)]
    return np.hstack(heads) @ W_o


class EncoderBlock:
    def __init__(self, d_model, num_heads, d_ff):
        rng = np.random.default_rng(0)
        self.num_heads = num_heads
        self.attention = [rng.normal(size=(d_model, d_model)) for _ in range(4)]
        shapes = (d_model, d_ff), d_ff, (d_ff, d_model), d_model
        self.mlp = [rng.normal(size=shape) / 10 for shape in shapes]
        self.norms = [{"gamma": np.ones(d_model), "beta": np.zeros(d_model)} for _ in range(2)]

    def forward(self, x, mask=None):
        attended = multi_head_attention(x, *self.attention, self.num_heads, mask)
        x = layer_norm(x + attended, **self.norms[0])
        return layer_norm(x + feed_forward(x, *self.mlp), **self.norms[1])
