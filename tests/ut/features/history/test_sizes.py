"""The sizes at which upstream's launches pass Ascend's limit, and shards of the vocabulary."""

import random
from itertools import pairwise

import pytest
import torch

from ascend_patches.features.bad_words.reference import bad_words
from ascend_patches.features.penalties.reference import penalties
from ascend_patches.harness import scenarios
from ascend_patches.harness.request import Request
from tests.support.cases import STRENGTHS
from tests.support.fixtures.ops import DEVICE, ON_GPU
from tests.support.op_drivers import Lists, ListWords, Slots, SlotWords

pytestmark = pytest.mark.large
VOCAB = 151_936


@pytest.mark.parametrize("make", [Slots, Lists])
def test_8192_rows_of_a_full_vocabulary(make, backend):
    # The interpreter takes a second a request, so it gets a sample of them.
    every = 127 if backend == "triton" and not ON_GPU else 1
    requests = [
        Request([0], [VOCAB - 1], [n + 1] * 7, **(STRENGTHS if n % every == 0 else {}))
        for n in range(1024)
    ]
    logits = torch.full((8192, VOCAB), 2, dtype=torch.float16, device=DEVICE)
    make(requests, VOCAB).process(logits)
    for n in range(0, 1024, every):
        rows = logits[8 * n : 8 * n + 8]
        assert rows[:, 0].tolist() == [1] * 8
        assert rows[:, -1].tolist() == [0.25] * 8
        assert rows[:, n + 1].tolist() == [2] + [0.75 - 0.5 * count for count in range(1, 8)]
        rows[:, [0, -1, n + 1]] = 2
    assert [float(extreme) for extreme in logits.aminmax()] == [2, 2]


@pytest.mark.parametrize("make", [SlotWords, ListWords])
def test_4096_rows_of_128_words(make, backend):
    every = 8 if backend == "triton" and not ON_GPU else 1
    words = [[token, token + 128] for token in range(128)]
    requests = [
        Request([0], [n % 100], [*range(100, 107)], bad_words=words * (n % every == every - 1))
        for n in range(512)
    ]
    scenarios.compare(make(requests, 256), bad_words, torch.float32)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("watched", [True, False])
def test_380_short_prompts_beside_four_of_50000_tokens(watched):
    rng = random.Random(0)
    lengths = [50_000 if n % 96 == 0 else 5 for n in range(384)]
    requests = [Request(rng.choices(range(3000), k=k), [7], [], **STRENGTHS) for k in lengths]
    scenarios.compare(Lists(requests, 3000, watched), penalties, torch.float32)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(("make", "answer"), [(Lists, penalties), (ListWords, bad_words)])
def test_each_ranks_slice_equals_that_slice_of_the_whole(make, answer):
    starts = [0, 12_576, 25_152, 37_728, 50_257]
    edges = [token for start in starts for token in (start - 1, start)]
    request = Request(edges[::2], edges[1::2], edges[3:], **STRENGTHS)
    request.bad_words = [[token] for token in edges[::2]] + [[edges[4], t] for t in edges[1::2]]
    whole = torch.randn(len(request.drafts) + 1, 50_257)
    expected = answer(whole, make([request], 50_257).rows())
    for start, end in pairwise(starts):
        shard = whole[:, start:end].to(DEVICE, copy=True)
        make([request], end - start, first_token=start).process(shard)
        torch.testing.assert_close(shard.cpu(), expected[:, start:end])


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(
    ("make", "request_of", "answer"),
    [
        (Slots, scenarios.penalised, penalties),
        (Lists, scenarios.penalised, penalties),
        (SlotWords, scenarios.censored, bad_words),
        (ListWords, scenarios.censored, bad_words),
    ],
)
def test_production_batches_over_many_steps(make, request_of, answer):
    rng, (count, steps) = random.Random(0), (24, 20) if ON_GPU else (2, 2)
    lengths = [rng.choice([30, 1024, 20_000 if ON_GPU else 2000]) for _ in range(count)]
    requests = [request_of(rng, 32_000, n, 256, rng.randint(0, 3)) for n in lengths]
    driver = make(requests, 32_000)
    for _ in range(steps):
        scenarios.compare(driver, answer, torch.float32)
        driver.advance([scenarios.tokens(rng, rng.randint(1, 4), 32_000) for _ in requests])
