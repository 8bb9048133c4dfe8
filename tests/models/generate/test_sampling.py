"""Sampling draws from the distribution that `transformers` defines, and a seed repeats it."""

import numpy as np
import pytest
import scipy.stats
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import burnish as bn
from burnish.models._sampling import Sampler


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(0.8, None, None), (2.0, 7, None), (None, None, 0.6), (1.5, 400, 0.9), (1.0, 5000, 1.0)],
)
def test_the_distribution(temperature, top_k, top_p):
    logits = np.random.default_rng(0).normal(50, 2.5, 1000).astype(np.float32)
    logits[::9] = -np.inf
    scores = TemperatureLogitsWarper(temperature or 1.0)(None, torch.tensor(logits[None]))
    scores = TopPLogitsWarper(top_p or 1.0)(None, TopKLogitsWarper(top_k or 1000)(None, scores))
    expected = 4000 * scores[0].double().softmax(0).numpy()
    sampler = Sampler("test", [[0]], temperature, top_k, top_p, 0)
    counts = np.bincount([sampler.choose(0, logits) for _ in range(4000)], minlength=1000)
    assert not counts[expected == 0].any() and counts[expected > 12].all()
    bins = np.where(expected > 12, np.arange(1000), expected.argmax())
    counts, expected = (np.bincount(bins, each)[np.unique(bins)] for each in (counts, expected))
    assert scipy.stats.chisquare(counts, expected).pvalue > 1e-3


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0}, {"temperature": 1e-320}])
def test_the_narrowest_settings_are_greedy(llama, options):
    assert llama.ours.generate([5], max_new_tokens=8, **options) == llama.expected([5], 8)


def test_ties_do_not_widen_the_choice():
    for top_k, top_p in ((3, None), (None, 0.25)):
        sampler = Sampler("test", [[0]], 1.0, top_k, top_p, 0)
        assert {sampler.choose(0, np.zeros(10, np.float32)) for _ in range(100)} == {0, 1, 2}


def test_seeds(llama):
    def sample(prompt=(5, 6), **options):
        return llama.ours.generate(prompt, max_new_tokens=12, temperature=2.0, **options)

    state = bn.random.get_state().tolist()
    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    first, other, repeat = sample([[5, 6], [9], [5, 6]], seed=1)
    assert (first, other) == (sample(seed=1), sample([9], seed=1)) and repeat != first
    llama.ours.generate([5], max_new_tokens=2)
    assert bn.random.get_state().tolist() == state
    bn.random.seed(3)
    unseeded = sample()
    assert sample() != unseeded
    bn.random.seed(3)
    assert sample() == unseeded
