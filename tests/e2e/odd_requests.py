"""Requests at and beyond the edges. Each may be refused, and none may harm the engine."""

from math import inf, nan

from ascend_patches_testbed.tiny_model import END_THINK, EOS, THINK, VOCAB, text

from tests.e2e.engines import MAX_MODEL_LEN
from tests.e2e.requests import Request

_PROMPT = [8, 9, 10, 11, 8]


def _odd(prompt=_PROMPT, invalid=False, undefined=False, **options):
    return Request(prompt, {"max_tokens": 3, **options}, 1, invalid, undefined)


def _invalid(**options):
    return _odd(invalid=True, **options)


def _undefined(**options):
    return _odd(undefined=True, **options)


_ONE_WORD = {"choice": [text(9)]}

ODD_REQUESTS = {
    "a stop id past the vocabulary": _invalid(min_tokens=2, stop_token_ids=[VOCAB]),
    "a negative stop id": _invalid(min_tokens=2, stop_token_ids=[-2]),
    "an allowed id past the vocabulary": _invalid(allowed_token_ids=[3, VOCAB]),
    "no allowed id": _invalid(allowed_token_ids=[]),
    "a bias past the vocabulary": _invalid(logit_bias={VOCAB: 1.0}),
    "a bias on a negative id": _invalid(logit_bias={-1: 1.0}),
    "a logprob id past the vocabulary": _invalid(logprob_token_ids=[VOCAB]),
    "more logprobs than tokens": _invalid(logprobs=VOCAB + 1),
    "a prompt id past the vocabulary": _invalid(prompt=[8, VOCAB], repetition_penalty=1.5),
    "a negative prompt id": _invalid(prompt=[-5, 8], detokenize=False, repetition_penalty=1.5),
    "a broken regex": _invalid(structured_outputs={"regex": "(w001"}),
    "top_k past the vocabulary": _odd(top_k=VOCAB + 7),
    "top_k just below the vocabulary": _odd(top_k=VOCAB - 1, top_p=0.9),
    "top_k past 32 bits": _odd(top_k=2**32 + 1),
    "a tiny top_p": _odd(top_p=1e-50),
    "min_p of 1": _odd(min_p=1.0),
    "a tiny temperature": _odd(temperature=1e-30),
    "the lowest seed": _odd(seed=-(2**63)),
    "a seed past 63 bits": _odd(seed=2**63 + 1),
    "all logprobs": _odd(logprobs=-1, prompt_logprobs=-1, max_tokens=2),
    "more logprobs than allowed ids": _odd(allowed_token_ids=[3, 4], logprobs=5),
    "logprobs of a one-token prompt": _odd(prompt=[8], prompt_logprobs=1),
    "a prompt that nearly fills the model": _odd(
        prompt=([8, 9, 10, 11] * MAX_MODEL_LEN)[: MAX_MODEL_LEN - 2], frequency_penalty=0.5
    ),
    "repeated ids": _odd(allowed_token_ids=[3, 3, 4], stop_token_ids=[4, 4], min_tokens=2),
    "every id allowed, twice": _odd(allowed_token_ids=list(range(VOCAB)) * 2),
    "a bias on every id": _odd(logit_bias=dict.fromkeys(range(VOCAB), 0.5)),
    "300 stop ids": _odd(stop_token_ids=list(range(300)), min_tokens=2),
    "300 bad words": _odd(bad_words=[text(token) for token in range(300)]),
    "a bad word of 1,100 tokens": _odd(bad_words=[text(9) * 1100]),
    "a grammar shorter than min_tokens": _odd(
        prompt=[END_THINK], structured_outputs=_ONE_WORD, min_tokens=3, max_tokens=4
    ),
    "no thinking at all": _odd(prompt=[8, THINK], thinking_token_budget=0),
    "an infinite temperature": _undefined(temperature=inf, top_k=5),
    "a temperature of NaN": _undefined(temperature=nan),
    "a bias of NaN": _undefined(logit_bias={9: nan}, top_p=0.9, logprobs=1),
    "an infinite bias": _undefined(logit_bias={9: inf}, top_k=3),
    "a repetition penalty of NaN": _undefined(repetition_penalty=nan),
    "a tiny repetition penalty": _undefined(repetition_penalty=1e-40),
    "every token banned": _undefined(allowed_token_ids=[3], bad_words=[text(3)], logprobs=1),
    "every token banned, greedy": _undefined(allowed_token_ids=[EOS], min_tokens=3, temperature=0),
    "a grammar against the allowed ids": _undefined(
        prompt=[END_THINK], structured_outputs=_ONE_WORD, allowed_token_ids=[3]
    ),
}
