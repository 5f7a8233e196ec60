import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checked import ref
from transformer_spec import END

A, B, DEPTH = END + 1, END + 2, 4


def random_model(seed, spread=2.0):
    def predict(prefix):
        logits = spread * np.random.default_rng([seed, len(prefix), *prefix]).normal(size=B + 1)
        logits[:END] = -np.inf
        logits[A:] -= np.inf if len(prefix) == DEPTH else 0
        return logits

    return predict


def table_model(table):
    """Probabilities of (END, A, B) by prefix; any other prefix ends."""

    def predict(prefix):
        with np.errstate(divide="ignore"):
            return np.log([0, 0, 0, *table.get(prefix, (1.0, 0, 0))])

    return predict


def exhaustive(predict, alpha):
    def score(tokens):
        steps = [(predict(tokens[:i]), token) for i, token in enumerate(tokens)]
        log_p = sum(logits[token] - math.log(np.exp(logits).sum()) for logits, token in steps)
        return log_p / ((5 + len(tokens)) / 6) ** alpha

    sentences = [(*s, END) for n in range(DEPTH + 1) for s in itertools.product((A, B), repeat=n)]
    return max((score(sentence), sentence) for sentence in sentences)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32), st.sampled_from([0.0, 0.6, 2.0]))
def test_a_wide_beam_equals_exhaustive_search(seed, alpha):
    found = ref.beam_search(random_model(seed), 1, 2**DEPTH, alpha)
    score, tokens = exhaustive(random_model(seed), alpha)
    assert (found.tokens, ref.score(found, alpha)) == (tokens, pytest.approx(score))


def test_the_beam_finds_what_greedy_search_misses():
    predict = table_model({(): (0, 0.6, 0.4), (A,): (0.5, 0.25, 0.25)})
    assert ref.greedy_search(predict, 1) == ((A, END), pytest.approx(math.log(0.3)))
    assert ref.beam_search(predict, 1, 2, 0.0) == ((B, END), pytest.approx(math.log(0.4)))


def test_the_search_waits_for_a_longer_winner():
    chain = {(A,) * n: (0, 1.0, 0) for n in range(1, 20)}
    predict = table_model({(): (0.6, 0.4, 0), **chain})
    assert ref.beam_search(predict, 1, 2, 0.0).tokens == (END,)
    assert ref.beam_search(predict, 1, 2, 0.6).tokens == (*[A] * 20, END)


def test_only_probabilities_up_to_the_end_matter():
    predict = random_model(3)

    def altered(prefix):
        assert END not in prefix
        return predict(prefix) + 7.0 * sum(prefix)

    assert ref.beam_search(altered, 1).tokens == ref.beam_search(predict, 1).tokens


def test_a_model_that_never_ends_stops_at_the_limit_and_ties_go_to_the_lower_id():
    def predict(prefix):
        return np.array([-np.inf] * A + [0.0, 0.0])

    assert ref.beam_search(predict, 3).tokens == ref.greedy_search(predict, 3).tokens == (A,) * 53
