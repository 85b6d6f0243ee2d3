import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from muster.kernels.layers import reference
from muster.protocol.requests import Sampling
from muster.workers.sampling.grammars import Grammars
from muster.workers.sampling.sampler import Sampler
from muster.workers.scheduling.steps import Admission

LOGITS = torch.tensor([0.3, 2.0, -1.0, 1.1, 1.5, -0.2, 0.9, -3.0])
DRAWS = 1500


def draw(logits, positions, prompt=(), generated=(), **sampling):
    sampler = Sampler(1, len(logits), reference, torch.device("cpu"), Grammars(samples=True))
    sampler.admit([Admission(0, Sampling(max_tokens=1, **sampling), list(prompt), list(generated))])
    positions = torch.tensor(positions)
    return sampler.sample(logits.expand(len(positions), -1), torch.zeros_like(positions), positions)


def assert_drawn_from(tokens, logits):
    counts, expected = tokens.bincount(minlength=len(logits)), logits.softmax(0) * len(tokens)
    assert not counts[expected == 0].any()
    assert ((counts - expected) ** 2 / expected)[expected > 0].sum() < 24.3  # chi-squared, 7 degrees, p = 0.001


@pytest.mark.parametrize(
    ("sampling", "warp"),
    [
        ({"temperature": 1.0}, lambda _, logits: logits),
        ({"temperature": 2.0, "top_k": 3}, TopKLogitsWarper(3)),
        ({"temperature": 0.7, "top_p": 0.8}, TopPLogitsWarper(0.8)),
    ],
)
def test_positions_draw_from_the_distribution_of_transformers(sampling, warp):
    assert_drawn_from(
        draw(LOGITS, range(DRAWS), seed=3, **sampling), warp(None, LOGITS[None] / sampling["temperature"])[0]
    )


def test_neighbouring_seeds_are_unrelated():
    runs = [draw(torch.zeros(8), range(400), seed=seed, temperature=1.0) for seed in (0, 1, 2**32)]
    for other in runs[1:]:
        for ours, theirs in ((runs[0], other), (runs[0][1:], other[:-1]), (runs[0][:-1], other[1:])):
            assert (ours == theirs).float().mean() < 0.2


@pytest.mark.parametrize(
    "sampling", [{"temperature": 1e-40}, {"temperature": 9.0, "top_p": 0.0}, {"temperature": 9.0, "top_k": 1}]
)
def test_the_narrowest_settings_are_greedy(sampling):
    assert draw(LOGITS, range(20), **sampling).unique().tolist() == [1]


def test_repetition_penalty_is_that_of_transformers():
    for logits in torch.randn(10, 12, generator=torch.Generator().manual_seed(0)) - torch.arange(10)[:, None] / 3:
        history = [0, 1, 2, 3]
        tokens = draw(logits, range(6), prompt=history[:2], generated=history[2:], repetition_penalty=3.0).tolist()
        for token in tokens:
            assert (
                token == RepetitionPenaltyLogitsProcessor(3.0)(torch.tensor([history]), logits[None].clone()).argmax()
            )
            history.append(token)


def test_presence_counts_once_frequency_every_time_and_neither_counts_the_prompt():
    logits = torch.tensor([2.5, 0.0, -9.0])
    assert draw(logits, range(5), prompt=[0], presence_penalty=1.0).tolist() == [0] * 5
    assert draw(logits, range(5), prompt=[0], presence_penalty=3.0).tolist() == [0, 1, 0, 0, 0]
    assert draw(logits, range(5), prompt=[0], frequency_penalty=1.0).tolist() == [0, 0, 0, 1, 0]
