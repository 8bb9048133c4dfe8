"""Sampling draws from the distribution that `transformers` defines, and a seed repeats it."""

import numpy as np
import pytest
import scipy.stats
import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import burnish as bn
from burnish.models._options import Options
from burnish.models._sampling import NOT_FINITE, Draw, sample


def draws(logits, count, device="cpu", **options):
    """Draw in batches of 200, so that rows are rejected in different rounds."""
    settings = Options(**{"temperature": 1.0} | options)
    scores = bn.asarray(np.tile(logits, (200, 1)), device=device)
    batches = (
        [Draw(settings, b"%d" % row, at) for row in range(200)] for at in range(count // 200)
    )
    return [token for batch in batches for token in sample(scores, batch)]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (0.8, None, 1.0, 0.0),
        (2.0, 7, 1.0, 0.0),
        (1.0, None, 0.6, 0.0),
        (1.5, 400, 0.9, 0.0),
        (1.0, 5000, 1.0, 0.0),
        (1.5, None, 1.0, 0.1),
        (2.0, 300, 0.3, 0.02),
    ],
)
def test_the_distribution(temperature, top_k, top_p, min_p, device):
    logits = np.random.default_rng(0).normal(50, 2.5, 1000).astype(np.float32)
    logits[::9] = -np.inf
    scores = TemperatureLogitsWarper(temperature)(None, torch.tensor(logits[None]))
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 1000)(None, scores))
    expected = 4000 * MinPLogitsWarper(min_p)(None, scores)[0].double().softmax(0).numpy()
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    counts = np.bincount(draws(logits, 4000, device, **options), minlength=1000)
    assert not counts[expected == 0].any() and counts[expected > 12].all()
    bins = np.where(expected > 12, np.arange(1000), expected.argmax())
    counts, expected = (np.bincount(bins, each)[np.unique(bins)] for each in (counts, expected))
    assert scipy.stats.chisquare(counts, expected).pvalue > 1e-3


@pytest.mark.parametrize(
    "options", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-320}]
)
def test_the_narrowest_settings_are_greedy(llama, options):
    assert llama.ours.generate([5], max_new_tokens=8, **options) == llama.expected([5], 8)


def test_ties_do_not_widen_the_choice():
    for options in ({"top_k": 3}, {"top_p": 0.25}):
        assert set(draws(np.zeros(10, np.float32), 200, **options)) == {0, 1, 2}


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.0}, {"temperature": 0.0}])
def test_logits_that_are_not_finite(value, options, device):
    logits = np.array([1, value, 2, 0], np.float32)
    assert set(draws(logits, 200, device, **options)) == {NOT_FINITE}


def test_seeds(llama):
    def reply(prompt=(5, 6), **options):
        return llama.ours.generate(prompt, max_new_tokens=12, temperature=2.0, **options)

    state = bn.random.get_state().tolist()
    assert reply(seed=1) == reply(seed=1) != reply(seed=2)
    first, other, repeat = reply([[5, 6], [9], [5, 6]], seed=1)
    assert (first, other) == (reply(seed=1), reply([9], seed=1)) and repeat != first
    llama.ours.generate([5], max_new_tokens=2)
    assert bn.random.get_state().tolist() == state
    bn.random.seed(3)
    unseeded = reply()
    assert reply() != unseeded
    bn.random.seed(3)
    assert reply() == unseeded
