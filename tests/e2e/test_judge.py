"""The suite proves something only while its judge passes right answers and fails wrong ones."""

import numpy as np
import pytest
from ascend_patches_testbed.tiny_model import EOS, VOCAB, logits_after

from tests.e2e import judge, reference
from tests.e2e.engines import Engine
from tests.e2e.requests import Answer, Completion, Request

ENGINE = Engine("plain")
GREEDY = {"temperature": 0, "max_tokens": 3}


def check(options, tokens, finish="length", logprobs=None):
    answer = Answer([Completion(tokens, finish, logprobs=logprobs)])
    judge.check_all([Request([8], options)], [answer], ENGINE)


def drawn(options, as_if):
    """Requests with `options`, and the answers of a sampler that uses the temperature `as_if`."""
    rng, options = np.random.default_rng(0), {**options, "max_tokens": 1, "ignore_eos": True}
    chances = np.exp(reference.log_softmax(logits_after(8) / as_if))
    tokens = rng.choice(VOCAB, 1500, p=chances).tolist()
    return [Request([8], options)] * 1500, [Answer([Completion([t], "length")]) for t in tokens]


@pytest.mark.parametrize(
    ("options", "right", "wrong", "fault"),
    [
        (GREEDY, [9, 10, 11], [9, 11, 8], "token 1 is 11, not 10"),
        (GREEDY, [9, 10, 11], [9, 10], "ends early"),
        (GREEDY, [9, 10, 11], [9, 10, 11, 8], "should end"),
        (GREEDY, [9, 10, 11], [9, 10, VOCAB], "outside the vocabulary"),
        ({**GREEDY, "bad_words": ["w009w010"]}, [9, 11, 8], [9, 10, 11], "not 11"),
        ({"max_tokens": 2, "top_k": 2}, [10, 8], [10, 9], "ruled out"),
        ({"max_tokens": 2, "min_tokens": 2}, [9, 8], [9, EOS], "ruled out"),
    ],
)
def test_wrong_tokens_are_found(options, right, wrong, fault):
    check(options, right)
    with pytest.raises(judge.WrongError, match=fault):
        check(options, wrong)


@pytest.mark.parametrize(("shift", "rank", "fault"), [(0.005, 2, "10 has -"), (0, 3, "has rank 3")])
def test_a_wrong_logprob_or_rank_is_found(shift, rank, fault):
    options, values = {"max_tokens": 1, "logprobs": 1}, reference.log_softmax(logits_after(8))
    check(options, [10], logprobs=[{9: (values[9], 1), 10: (values[10], 2)}])
    with pytest.raises(judge.WrongError, match=fault):
        check(options, [10], logprobs=[{9: (values[9], 1), 10: (values[10] + shift, rank)}])


def test_draws_at_another_temperature_are_found():
    judge.check_distribution(judge.check_all(*drawn({}, as_if=1), ENGINE).places)
    with pytest.raises(judge.WrongError, match="favour likely tokens"):
        judge.check_distribution(judge.check_all(*drawn({}, as_if=0.8), ENGINE).places)


def test_an_ignored_option_is_found():
    judge.check_effect(["temperature"], *drawn({"temperature": 0.9}, as_if=0.9), ENGINE)
    with pytest.raises(judge.WrongError, match="no effect of temperature"):
        judge.check_effect(["temperature"], *drawn({"temperature": 0.9}, as_if=1), ENGINE)
