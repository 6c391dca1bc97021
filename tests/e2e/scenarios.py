"""The batches that the suite sends. Each comes from its own name as a seed."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from ascend_patches_testbed.tiny_model import RING, STATES, THINK, text

from tests.e2e import judge
from tests.e2e.engines import BLOCK_SIZE, release_is
from tests.e2e.odd_requests import ODD_REQUESTS
from tests.e2e.options import OPTIONS, habit_after
from tests.e2e.requests import Pause, Request

ALONE = 1000  # steps between two requests that must not meet
# An option leaves these out of a mix: vLLM refuses the pair, or documents no answer for it.
_CLASHES = {
    "structured_outputs": {
        *("allowed_token_ids", "bad_words", "stop_token_ids", "ignore_eos", "min_tokens"),
        "thinking_token_budget",
    },
    "thinking_token_budget": {"allowed_token_ids", "min_tokens", "ignore_eos"},
    "logprob_token_ids": {"logprobs"},
    "prompt_logprob_token_ids": {"prompt_logprobs"},
    "stop": {"min_tokens", "stop_token_ids"},
}
# They tell the logprobs modes apart.
_BESIDE_LOGPROBS = ("temperature", "top_k", "top_p", "presence_penalty", "bad_words")
# The step at which each request joins, its length and its options. The patch is off from 1 to 6.
_SWITCHING = [
    (0, 3, "top_k top_p"),
    (0, 11, "presence_penalty bad_words"),
    (0, 11, "frequency_penalty logprobs"),
    (1, 3, "logit_bias"),
    (1, 9, "allowed_token_ids"),
    (5, 6, "repetition_penalty top_k top_p"),
    (5, 6, ""),
    (5, 7, "structured_outputs"),
    (7, 4, "allowed_token_ids temperature"),
    (7, 4, "bad_words"),
    (8, 3, ""),
]


@dataclass(frozen=True)
class Scenario:
    name: str
    row: str  # of the table
    requests: list
    # Beyond each answer by itself: a function of the requests, the answers and the engine.
    check: Callable = lambda requests, answers, engine: None
    bystanders: int = 0  # so many of the last requests have no options, and must be served
    repeats: int = 0  # so many of the last requests draw again what earlier ones drew
    must_preempt: bool = False
    pause: Pause | None = None


def scenarios_for(engine, fields, size):
    """`fields` are those of this release. `size` is the number of requests for each option."""
    options = [option for option in OPTIONS if option.name in fields]
    mixable = [option for option in options if option.in_mixes]
    scenarios = [_option_alone(option, engine, size) for option in options]
    scenarios += [_seed(size), _watermark(), _mixes(mixable, engine, size)]
    scenarios += [_isolation(mixable, engine, size), _draws(engine, size)]
    scenarios += [
        _odd(name, request)
        for name, request in ODD_REQUESTS.items()
        if engine.odd and request.options.keys() <= fields
    ]
    if engine.row:
        scenarios = [replace(each, row=engine.row) for each in scenarios]
    if engine.only:
        return [each for each in scenarios if each.name in engine.only]
    needs_settings = ("extra_args", "trace_decode_token_ids", "watermarking")
    return [each for each in scenarios if each.name not in needs_settings]


def _request(rng, options, *, greedy, joins, prompt_length=None):
    """Its prompt goes around a ring, so that an n-gram drafter has something to offer."""
    length, first = prompt_length or rng.randint(5, 7), rng.randrange(STATES)
    lap = [first - first % RING + (first + step) % RING for step in range(length)]
    prompt = [rng.randrange(THINK), *lap[1:]]
    ends = [end for option in options if (end := option.prompt_end(rng))]
    prompt += max(ends, key=lambda end: max(end), default=[])
    arguments = {"max_tokens": rng.randint(7, 10), "temperature": 0 if greedy else 1.0}
    if not greedy and rng.random() < 0.5:
        arguments["seed"] = rng.getrandbits(48)
    for option in options:
        if not (greedy and option.random_only):
            arguments |= option.values(rng, prompt, habit_after(prompt))
    return Request(prompt, arguments, joins)


def _with(request, **options):
    return replace(request, options={**request.options, **options})


def _bystander(joins):
    return Request([20, 21, 22], {"temperature": 0, "max_tokens": 4}, joins)


def _option_alone(option, engine, size):
    """The batch is all greedy, then mixed, then all random; samplers have a path for each."""
    rng, requests = random.Random(f"{option.name} {engine.name}"), []
    for index in range(size):
        greedy = index < size // 2 and not option.random_only
        beside = []
        if option.name in ("logprobs", "logprob_token_ids"):
            beside = rng.sample([each for each in OPTIONS if each.name in _BESIDE_LOGPROBS], 2)
        request = _request(rng, [*beside, option], greedy=greedy, joins=index * 4 // size)
        if option.name == "repetition_detection":
            request = _with(request, max_tokens=10)
        elif option.name not in ("ignore_eos", "min_tokens", "structured_outputs"):
            request = _with(request, ignore_eos=True)
        requests.append(request)

    def has_an_effect(requests, answers, engine):
        if not any(answer.refusal for answer in answers):
            judge.check_effect(option.fields, requests[:size], answers[:size], engine)

    row = f"logprobs: {engine.logprobs_mode}" if option.name == "logprobs" else option.name
    return Scenario(option.name, row, [*requests, _bystander(3)], has_an_effect, bystanders=1)


def _tokens(answer):
    return [completion.tokens for completion in answer.completions]


def _again(subjects, joins):
    """Requests that repeat `subjects`, the first of the batch, and the check that they agree."""

    def agree(requests, answers, engine):
        for request, first, second in zip(
            subjects, answers, answers[-len(subjects) :], strict=False
        ):
            if _tokens(first) != _tokens(second):
                raise judge.WrongError(
                    f"a seed gives {_tokens(first)} in one batch and {_tokens(second)} in another "
                    f"for {judge.describe(request)}"
                )

    return [replace(each, joins=joins(index)) for index, each in enumerate(subjects)], agree


def _seed(size):
    rng = random.Random("seed")
    first = _with(_request(rng, [], greedy=False, joins=0), ignore_eos=True, temperature=1.5)
    seeded = [_with(first, seed=seed) for seed in range(size // 2)]
    repeats, agree = _again(seeded, lambda index: ALONE)

    def decides(requests, answers, engine):
        agree(requests, answers, engine)
        if _tokens(answers[0]) == _tokens(answers[1]):
            raise judge.WrongError(f"two seeds both give {_tokens(answers[0])}")

    return Scenario("seed", "seed", seeded + repeats, decides, repeats=len(repeats))


def _watermark():
    """A watermark's key takes the place of the seed, unless the request opts out."""
    # The first token is the watermark's context. The bias fixes it, and the bad word ends its run.
    fixed_start = {"logit_bias": {9: 80.0}, "bad_words": [text(9, 9)]}
    plain = Request([8], {"temperature": 2.0, "max_tokens": 2, **fixed_start})
    requests = [_with(plain, seed=seed, watermarking=seed >= 4) for seed in range(8)]

    def is_keyed(requests, answers, engine):
        opted_out, marked = ({str(_tokens(a)) for a in part} for part in (answers[:4], answers[4:]))
        if not answers[4].refusal and (len(marked) > 1 or len(opted_out) == 1):
            raise judge.WrongError(f"marked requests give {marked}, and the others {opted_out}")

    return Scenario("watermarking", "watermarking", requests, is_keyed, repeats=4)


def _mixed_request(rng, options, *, joins, long, greedy):
    chosen = {option.name: option for option in rng.sample(options, rng.randint(0, 6))}
    for name, clashes in _CLASHES.items():
        if name in chosen:
            chosen = {key: option for key, option in chosen.items() if key not in clashes}
    # A long prompt nearly fills a block, and its output needs another.
    length = BLOCK_SIZE - rng.randint(3, 5) if long else None
    if long and rng.random() < 0.8:
        chosen.pop("prompt_logprobs", None)  # slow to interpret
    return _request(rng, list(chosen.values()), greedy=greedy, joins=joins, prompt_length=length)


def crowd(rng, options, count, long_share):
    return [
        _mixed_request(
            rng,
            options,
            joins=index // 2,
            long=rng.random() < long_share,
            greedy=rng.random() < 0.4,
        )
        for index in range(count)
    ]


def _mixes(options, engine, size):
    rng = random.Random(f"mixes {engine.name}")
    # Whatever is refused or ends early, these overflow the cache.
    heavy = [
        _with(
            _request(rng, [option], greedy=False, joins=0, prompt_length=BLOCK_SIZE - 6),
            max_tokens=16,
            ignore_eos=True,
        )
        for option in options
        if option.name
        in (
            "top_k",
            "top_p",
            "temperature",
            "logprobs",
            "allowed_token_ids",
            "frequency_penalty",
            "bad_words",
        )
    ]
    requests = heavy + crowd(rng, options, 5 * size, long_share=0.5)
    return Scenario("mixes", "mixes", requests, must_preempt=True)


def _isolation(options, engine, size):
    """Seeded requests, in a crowd and then each alone."""
    rng = random.Random(f"isolation {engine.name}")
    # Preemption and a full step both drop draft tokens, and vLLM then draws differently.
    long_share = 0 if engine.drafts else 0.7
    subjects = [
        _mixed_request(rng, options, joins=2 + index, long=rng.random() < long_share, greedy=False)
        for index in range(size)
    ]
    subjects = [_with(request, seed=rng.getrandbits(48)) for request in subjects]
    repeats, agree = _again(subjects, lambda index: ALONE * (index + 1))
    requests = subjects + crowd(rng, options, 2 * size, long_share) + repeats
    return Scenario("isolation", "isolation", requests, agree, repeats=size)


def _draws(engine, size):
    """Enough draws to show a small bias, such as draft tokens that are accepted too often."""
    rng = random.Random(f"draws {engine.name}")
    filters = [{}, {"temperature": 0.7}, {"top_k": 4, "top_p": 0.85}, {"top_p": 0.9}]
    requests = [
        _with(
            _request(rng, [], greedy=False, joins=0), max_tokens=8 * size, ignore_eos=True, **each
        )
        for each in filters * 2
    ]
    return Scenario("draws", "draws", requests)


def switching(patch_ids, engine):
    """The patches go off and on while requests join, change rows and leave.

    Their faults may show while they are off. Every token that is drawn afterwards must be right.
    """
    name, requests = f"switching: {' '.join(patch_ids)}", []
    rng, named = random.Random(name), {option.name: option for option in OPTIONS}
    pause = Pause(patch_ids, range(1, 7))
    for joins, length, names in _SWITCHING:
        fatal = _fatal_without(patch_ids, engine) if joins < pause.steps.stop else ()
        options = [named[each] for each in names.split() if each not in fatal]
        greedy = not any(option.random_only for option in options)
        request = _request(rng, options, greedy=greedy, joins=joins)
        has_grammar = "structured_outputs" in request.options
        length *= 2 if engine.drafts and length > 3 else 1
        requests.append(_with(request, max_tokens=length, ignore_eos=not has_grammar))

    def spans_the_pause(requests, answers, engine):
        served = [each for answer in answers for each in answer.completions if each.unpatched]
        assert any(max(each.unpatched) + 1 < len(each.tokens) for each in served)

    return Scenario(name, engine.row or "mixes", requests, spans_the_pause, pause=pause)


def _fatal_without(patch_ids, engine):
    """The options that the release dies of while these patches are off."""
    fatal = []
    if "v1_allowed_tokens" in patch_ids and engine.drafts and release_is("<0.18"):
        fatal += ["allowed_token_ids"]
    if "v1_reduce_sample" in patch_ids and engine.ascend_setting:
        fatal += ["allowed_token_ids", "logit_bias", "logprobs", "structured_outputs"]
        fatal += ["top_k", "top_p"]  # the ranks' slices differ in width
    if {"v1_grammar_mask", "v1_grammar_rows"} <= {*patch_ids}:
        fatal += ["structured_outputs"]
    if {"v2_step", "v2_top_k_top_p"} <= {*patch_ids}:
        fatal += ["top_k", "top_p"]
    return fatal


def _odd(name, request):
    return Scenario(name, "odd requests", [request, _bystander(0)], bystanders=1)
