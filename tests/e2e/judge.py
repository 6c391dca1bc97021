"""Compares answers with the reference, token by token, given the tokens that came before.

So a random request is checked as closely as a greedy one.
"""

import math
import random
from dataclasses import dataclass, field, replace

import numpy as np
from ascend_patches_testbed.tiny_model import VOCAB, logits_after
from scipy import stats

from tests.e2e import reference

ROUNDING = 2e-5  # of a sum of probabilities in float32
TOLERANCE = 2e-3  # of a logprob; the model's logits are four times further apart
FALSE_ALARM = 1e-6  # the chance that a test of right draws fails


class WrongError(Exception):
    """How an answer differs from the reference."""


@dataclass
class Draws:
    """Each random token's place in its own distribution: uniform, if the draws are right."""

    _jitter: random.Random
    places: list = field(default_factory=list)
    log_likelihood: float = 0.0

    def add(self, logits, token):
        logprobs = reference.log_softmax(logits)
        self.log_likelihood += logprobs[token]
        if np.isfinite(logits).sum() > 1:
            ahead = np.exp(logprobs[logits > logits[token]]).sum()
            self.places.append(ahead + self._jitter.random() * np.exp(logprobs[token]))


def check_distribution(places):
    if not places:
        return
    z = (np.mean(places) - 0.5) * math.sqrt(12 * len(places))
    if min(2 * stats.norm.sf(abs(z)), stats.kstest(places, "uniform").pvalue) < FALSE_ALARM:
        side = "unlikely" if z > 0 else "likely"
        raise WrongError(f"{len(places)} draws favour {side} tokens (z = {z:.1f})")


def check_all(requests, answers, engine):
    """Raise `WrongError` at the first wrong answer. Return the random draws."""
    # The places of many batches are pooled, so the same jitter in each would add up to a bias.
    draws = Draws(random.Random(repr([(each.prompt, sorted(each.options)) for each in requests])))
    for request, answer in zip(requests, answers, strict=True):
        _require(not answer.server_error, f"{answer.refusal} is no cause; for {describe(request)}")
        if answer.refusal is None:
            try:
                _check(request, answer, engine, draws)
            except WrongError as error:
                got = [completion.tokens for completion in answer.completions]
                raise WrongError(f"{error}; got {got} for {describe(request)}") from None
    return draws


def check_effect(fields, requests, answers, engine):
    """The answers must fit the reference with `fields` far better than the one without them."""
    ignoring = [
        replace(request, options={k: v for k, v in request.options.items() if k not in fields})
        for request in requests
    ]
    try:
        without = check_all(ignoring, answers, engine).log_likelihood
    except WrongError:
        return
    if check_all(requests, answers, engine).log_likelihood < without + math.log(20):
        raise WrongError(f"the answers show no effect of {', '.join(fields)}")


def describe(request):
    prompt = request.prompt
    shown = prompt if len(prompt) < 12 else f"{len(prompt)} tokens ending {prompt[-4:]}"
    return f"prompt {shown}, {str(request.options)[:600]}"


def _require(holds, fault):
    if not holds:
        raise WrongError(fault)


def _check(request, answer, engine, draws):
    _require(not request.invalid, "an invalid request is served")
    _require(len(answer.completions) == request.options.get("n", 1), "not n completions")
    for completion in answer.completions:
        ids = completion.tokens + [token for row in completion.logprobs or [] for token in row]
        _require(all(0 <= token < VOCAB for token in ids), "an id is outside the vocabulary")
        if not request.undefined:
            _check_completion(request, completion, engine, draws)
    _check_prompt_logprobs(request, answer, engine)


def _check_completion(request, completion, engine, draws):
    options, tokens = request.options, completion.tokens
    wants_logprobs = "logprobs" in options or "logprob_token_ids" in options
    rows = len(completion.logprobs or [])
    _require(rows == wants_logprobs * len(tokens), f"{rows} rows of logprobs")
    _require(completion.flat == options.get("flat_logprobs", False), "the logprobs' container")
    reason, said = None, []
    while reason is None:
        _require(len(said) < len(tokens), f"it ends early, for '{completion.finish}'")
        token = tokens[len(said)]
        if len(said) not in completion.unpatched:
            fitting = _logits_that_allow(token, request, said, engine)
            if reference.temperature(options):
                draws.add(fitting[0], token)
            if wants_logprobs:
                got = completion.logprobs[len(said)]
                _check_logprobs(got, token, request, said, fitting, engine)
        said.append(token)
        reason = reference.finish_reason(request, said)
    _require(len(tokens) == len(said), f"it should end after {len(said)} tokens")
    _require(completion.finish == reason, f"it ends for '{completion.finish}', not '{reason}'")
    if "stop" in options:
        expected = reference.text_until_stop(request, said)
        _require(completion.text == expected, f"the text is {completion.text}, not {expected}")


def _logits_that_allow(token, request, said, engine):
    """A token on the very edge of min-p or top-p may fall on either side."""
    has_edge = request.options.keys() & {"min_p", "top_p"}
    slacks = (0, ROUNDING, -ROUNDING) if has_edge else (0,)
    rows = [reference.processed_logits(request, said, engine.reasoning, slack) for slack in slacks]
    if reference.temperature(request.options):
        fitting = [row for row in rows if np.isfinite(row[token])]
        _require(fitting, f"token {len(said)} is {token}, which is ruled out")
        return fitting
    best = rows[0].argmax()
    _require(rows[0][token] > rows[0][best] - 1e-4, f"token {len(said)} is {token}, not {best}")
    return rows[:1]


def _check_logprobs(got, token, request, said, processed, engine):
    if engine.logprobs_mode.startswith("raw"):
        rows = [reference.raw_logits(request, said)]
        # As in vLLM on a GPU, which masks for a grammar before the sampler sees the logits.
        if allowed := reference.grammar_allows(request, said, engine.reasoning):
            rows = [reference.only(rows[0], allowed)]
    elif reference.forced_token(request, said) is None:
        rows = processed
    else:
        return  # how a token is forced is not documented
    options = request.options
    asked = options.get("logprobs"), options.get("logprob_token_ids")
    faults = [_logprobs_fault(got, token, _in_mode(row, engine), *asked) for row in rows]
    _require(not all(faults), f"{engine.logprobs_mode} of token {len(said)}: {faults[0]}")


def _in_mode(logits, engine):
    return logits if engine.logprobs_mode.endswith("logits") else reference.log_softmax(logits)


def _logprobs_fault(got, token, values, count, ids=None):
    count = VOCAB if count == -1 else count
    best = [] if ids else np.argsort(-values)[:count]
    needed = {token, *(ids or best[np.isfinite(values[best])].tolist())}
    # Tokens that are ruled out tie, so any of them may fill the list.
    most = len(needed) if ids or (token in best and len(needed) == count) else count + 1
    if not needed <= got.keys() or len(got) > max(most, len(needed)):
        return f"they are of {list(got)[:12]}, not {sorted(needed)[:12]}"
    listed = np.array(list(got))
    given, ranks = np.array(list(got.values()), dtype=float).T
    if not (close := np.isclose(given, values[listed], rtol=1e-5, atol=TOLERANCE)).all():
        at = close.argmin()
        return f"{listed[at]} has {given[at]:.3f}, not {values[listed[at]]:.3f}"
    ascending = np.sort(values)
    first, last = (VOCAB - ascending.searchsorted(values[listed] + gap) for gap in (1e-4, -1e-4))
    # vLLM numbers the ids that were asked for by their place in the list.
    ranked = np.isfinite(given) & ~np.isin(listed, ids or [])
    if (misplaced := ranked & ((ranks <= first) | (ranks > last))).any():
        at = misplaced.argmax()
        return f"{listed[at]} has rank {ranks[at]:.0f}, not {last[at]}"
    return None


def _check_prompt_logprobs(request, answer, engine):
    options, prompt = request.options, request.prompt
    count, ids = options.get("prompt_logprobs"), options.get("prompt_logprob_token_ids")
    start = options.get("prompt_logprob_start", 0)
    got = answer.prompt_logprobs or []
    _require(len(got) == (count is not None) * len(prompt), f"{len(got)} rows of prompt logprobs")
    for position, row in enumerate(got):
        _require((row is None) == (position <= start), f"prompt logprobs at {position}: {row}")
        if row is not None:
            values = _in_mode(logits_after(prompt[position - 1]), engine)
            fault = _logprobs_fault(row, prompt[position], values, count)
            _require(not fault, f"{engine.logprobs_mode} of prompt token {position}: {fault}")
    _require((ids is None) == (answer.prompt_scores is None), "the prompt's scores are missing")
    if ids is not None:
        rows = zip(prompt[start:-1], ids, strict=True)
        expected = np.array([_in_mode(logits_after(last), engine)[row] for last, row in rows])
        scores = np.array(answer.prompt_scores)
        close = scores.shape == expected.shape and np.allclose(scores, expected, atol=TOLERANCE)
        _require(close, f"the prompt's scores are {scores.tolist()}, not {expected.tolist()}")
