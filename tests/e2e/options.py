"""Every field of `SamplingParams`: how to set it so that it matters, or why it cannot."""

from collections.abc import Callable
from dataclasses import dataclass

from ascend_patches_testbed.tiny_model import END_THINK, THINK, VOCAB, logits_after, text

IRRELEVANT = {
    "detokenize": "text only",
    "skip_special_tokens": "text only",
    "spaces_between_special_tokens": "text only",
    "output_kind": "how the same output is delivered",
    "stream_interval": "how the same output is delivered",
    "output_text_buffer_length": "set by vLLM",
    "skip_clone": "who owns the object",
    "skip_reading_prefix_cache": "what is computed again, not what comes out",
    "truncate_prompt_tokens": "cuts the prompt before the engine sees it",
    "routed_experts_prompt_start": "a report on a mixture of experts",
}


@dataclass(frozen=True)
class Option:
    """`values(rng, prompt, habit)` gives its arguments. `habit` is the model's greedy output."""

    fields: tuple
    values: Callable
    random_only: bool = False
    prompt_end: Callable = lambda rng: []
    in_mixes: bool = True

    @property
    def name(self):
        return self.fields[0]


def habit_after(prompt, length=8):
    tokens = prompt[-1:]
    for _ in range(length):
        tokens.append(int(logits_after(tokens[-1]).argmax()))
    return tokens[1:]


def _words(tokens):
    return [token for token in tokens if token < THINK]


def _signed(rng, low, high):
    return rng.choice([1, 1, -1]) * rng.uniform(low, high)


def _bad_words(rng, prompt, habit):
    words = _words(habit)
    start = rng.randrange(2)
    # The last one begins in the prompt, and so bans nothing at first.
    chosen = [
        words[start : start + rng.randint(2, 3)],
        [words[-1] ^ 1],
        _words(prompt)[-1:] + words[:1],
    ]
    return {"bad_words": [text(*word) for word in chosen[: rng.randint(1, 3)]]}


def _grammar(rng, prompt, habit):
    words = _words(habit)
    # Each follows the habit for a while, so that some draft tokens fit and some do not.
    sentences = [text(*words[:kept], *rng.sample(range(THINK), 2)) for kept in (0, 1, 3)]
    forms = {
        "choice": sentences,
        "regex": "|".join(sentences),
        "grammar": "root ::= " + " | ".join(f'"{sentence}"' for sentence in sentences),
    }
    form = rng.choice(list(forms))
    return {"structured_outputs": {form: forms[form]}, "ignore_eos": False}


def _stop(rng, prompt, habit):
    words = _words(habit)
    return {
        "stop": [text(*words[1:3])[rng.choice([0, 2]) :]],
        "include_stop_str_in_output": rng.random() < 0.5,
    }


def _prompt_scores(rng, prompt, habit):
    start = rng.randrange(max(len(prompt) - 4, 0), len(prompt) - 1)
    ids = [rng.sample(range(VOCAB), 3) for _ in prompt[start + 1 :]]
    return {"prompt_logprob_token_ids": ids, "prompt_logprob_start": start}


def _one(field, value, **more):
    return Option((field,), lambda rng, prompt, habit: {field: value(rng, habit)}, **more)


def _about_to_end(rng):
    return [rng.choice([12, 28, 44]) + rng.randrange(3)]


OPTIONS = [
    _one(
        "temperature", lambda rng, _: rng.choice([0.3, 1.9]) + rng.random() / 10, random_only=True
    ),
    _one("top_k", lambda rng, _: rng.choice([1, 2, 2, 3, 40]), random_only=True),
    _one("top_p", lambda rng, _: rng.uniform(0.3, 0.8), random_only=True),
    _one("min_p", lambda rng, _: rng.uniform(0.2, 0.6), random_only=True),
    _one("presence_penalty", lambda rng, _: _signed(rng, 1.2, 2)),
    _one("frequency_penalty", lambda rng, _: _signed(rng, 0.9, 2)),
    _one("repetition_penalty", lambda rng, _: rng.uniform(1.6, 2.5) ** rng.choice([1, 1, -1])),
    Option(("bad_words",), _bad_words),
    _one(
        "allowed_token_ids",
        lambda rng, habit: sorted({*_words(habit)[1:3], *rng.sample(range(THINK), 6)}),
    ),
    _one(
        "logit_bias",
        lambda rng, habit: {habit[1]: -rng.uniform(2, 4), rng.randrange(THINK): rng.uniform(9, 13)},
    ),
    Option(
        ("min_tokens",),
        lambda rng, prompt, habit: {"min_tokens": rng.randint(3, 5), "ignore_eos": False},
        prompt_end=_about_to_end,
    ),
    _one("stop_token_ids", lambda rng, habit: [habit[rng.randint(1, 3)], rng.randrange(VOCAB)]),
    _one("ignore_eos", lambda rng, _: True, prompt_end=_about_to_end),
    _one("max_tokens", lambda rng, _: rng.randint(1, 6), in_mixes=False),
    Option(("stop", "include_stop_str_in_output"), _stop),
    _one(
        "repetition_detection",
        lambda rng, _: {"max_pattern_size": 4, "min_count": 2},
        prompt_end=lambda rng: [rng.randrange(4, 12)],
    ),
    _one("n", lambda rng, _: 2, random_only=True),
    _one("logprobs", lambda rng, _: rng.choice([0, 1, 3, 5, 12])),
    _one("prompt_logprobs", lambda rng, _: rng.choice([0, 2, 4])),
    Option(
        ("flat_logprobs",),
        lambda *_: {"flat_logprobs": True, "logprobs": 2},
        in_mixes=False,
    ),
    _one(
        "logprob_token_ids",
        lambda rng, habit: sorted({habit[0], *rng.sample(range(VOCAB), rng.randint(1, 3))}),
    ),
    Option(("prompt_logprob_token_ids", "prompt_logprob_start"), _prompt_scores),
    Option(
        ("structured_outputs",),
        _grammar,
        # With a reasoning parser, the grammar holds from `</think>`: now, or in a few tokens.
        prompt_end=lambda rng: rng.choice([[END_THINK], [THINK, rng.choice([1, 2, 3])]]),
    ),
    _one(
        "thinking_token_budget",
        lambda rng, _: rng.randint(2, 4),
        prompt_end=lambda rng: rng.choice([[THINK], [THINK, 9]]),
    ),
    _one("extra_args", lambda rng, habit: {"banned": habit[1:3]}, in_mixes=False),
    _one("trace_decode_token_ids", lambda rng, _: rng.sample(range(VOCAB), 4), in_mixes=False),
    _one("logits_processors", lambda rng, _: [max], in_mixes=False),
]
# These have scenarios of their own, because they show only between requests.
BETWEEN_REQUESTS = ("seed", "watermarking")
COVERED = {*BETWEEN_REQUESTS, *(field for option in OPTIONS for field in option.fields)}
