"""The bounds that keep a right server from being called wrong."""

import math
import random

import pytest

from ascend_patches.remote.chances import Draw, chance

MARGIN, WIDTH, VOCAB = 0.3, 20, 60


def test_the_chance_of_a_count_is_never_understated():
    for draws, share in ((32, 0.5), (48, 0.07), (200, 0.03)):
        exact = [
            math.comb(draws, hits) * share**hits * (1 - share) ** (draws - hits)
            for hits in range(draws + 1)
        ]
        for hits in range(draws + 1):
            tail = sum(exact[hits:] if hits > draws * share else exact[: hits + 1])
            assert tail <= chance(hits, draws, share, share) * (1 + 1e-9)
    assert chance(32, 32, 0.4, 0.5) == pytest.approx(0.5**32)


def shares(logits, temperature, top_k=VOCAB, top_p=math.inf, min_p=0):
    """As vLLM documents it. Top-k keeps ties."""
    weights = {t: math.exp((x - max(logits)) / temperature) for t, x in enumerate(logits)}
    bar = max(sorted(weights.values())[-top_k], min_p)
    kept, weights = {}, {t: w for t, w in weights.items() if w >= bar}
    for token in sorted(weights, key=weights.get, reverse=True):
        if sum(kept.values()) < top_p * sum(weights.values()):
            kept[token] = weights[token]
    return {token: weight / sum(kept.values()) for token, weight in kept.items()}


@pytest.mark.parametrize("is_logprobs", [True, False])
def test_the_true_shares_lie_within_the_bounds_whatever_the_noise_and_the_ties(is_logprobs):
    rng = random.Random(0)
    for _ in range(1500):
        spread = rng.choice([0.5, 1.5, 3])
        logits = [round(rng.gauss(0, spread) * 8) / 8 for _ in range(VOCAB)]
        best = sorted(shares(logits, 1).items(), key=lambda item: -item[1])[:WIDTH]
        row = {token: math.log(p) if is_logprobs else logits[token] for token, p in best}
        k, p = {"top_k": rng.randint(2, 4)}, {"top_p": rng.uniform(0.05, 0.9)}
        filters = rng.choice([{}, k, p, k | p, {"min_p": rng.uniform(0.05, 0.9)}])
        options = {"temperature": 1 if filters else rng.choice([0.2, 0.6, 1]), **filters}
        true = shares([x + rng.choice([-1, 0, 1]) / 8 for x in logits], **options)
        draw, tokens = Draw(row, options, MARGIN, is_logprobs), list(row)
        assert set(tokens[: draw.sure]) <= true.keys()
        assert draw.possible == WIDTH or true.keys() <= set(tokens[: draw.possible])
        is_whole = is_logprobs and options == {"temperature": 1}
        counted = 1 if is_whole else sum(true.get(token, 0) for token in tokens)
        for count in (1, 2, 4):
            least, most = draw.share_of_best(count)
            share = sum(true.get(token, 0) for token in tokens[:count]) / counted
            assert least - 1e-9 <= share <= most + 1e-9
