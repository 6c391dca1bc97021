"""What vLLM documents for each option, for one request and one token at a time, in float64.

It shares no code with vLLM or with the patches. The order is that of the docstring of vLLM's
`Sampler`. The model's logits come from the table that its weights were made from.
"""

import re
from collections import Counter

import numpy as np
from ascend_patches_testbed.tiny_model import END_THINK, EOS, THINK, VOCAB, logits_after, text

from tests.e2e.engines import MAX_MODEL_LEN

GREEDY_BELOW = 1e-5
LOWEST_TEMPERATURE = 0.01  # vLLM raises a smaller positive one to this


def temperature(options):
    asked = options.get("temperature", 1.0)
    return max(asked, LOWEST_TEMPERATURE) if asked else 0


def log_softmax(logits):
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def only(logits, tokens):
    return np.where(np.isin(np.arange(VOCAB), list(tokens)), logits, -np.inf)


def raw_logits(request, output):
    return logits_after((request.prompt + output)[-1])


def processed_logits(request, output, reasoning, slack=0.0):
    """The logits that the next token is drawn from. `slack` widens min-p and top-p a little."""
    options = request.options
    logits = _penalised(_constrained(request, output, reasoning), request, output)
    if (forced := forced_token(request, output)) is not None:
        return only(raw_logits(request, output), [forced])
    if not temperature(options) or np.isinf(logits).all():
        return logits
    logits = logits / temperature(options)
    logits[np.exp(logits - logits.max()) < min(options.get("min_p", 0) - slack, 1)] = -np.inf
    best_first = np.argsort(-logits, kind="stable")
    if options.get("top_k", 0) > 0:
        logits[best_first[options["top_k"] :]] = -np.inf
    if options.get("top_p", 1) < 1:
        mass = np.exp(log_softmax(logits))[best_first].cumsum()
        logits[best_first[1:][mass[:-1] >= options["top_p"] + slack]] = -np.inf
    return logits


def forced_token(request, output):
    options = request.options
    if trace := options.get("trace_decode_token_ids"):
        return trace[len(output)]
    if (budget := options.get("thinking_token_budget")) is not None:
        for thought, token in enumerate(reversed(request.prompt + output)):
            if token in (THINK, END_THINK):
                return END_THINK if token == THINK and thought >= budget else None
    return None


def grammar_allows(request, output, reasoning):
    """The tokens that may come next, or None if any may. Each grammar is a list of sentences."""
    if "structured_outputs" not in request.options:
        return None
    if reasoning and END_THINK not in request.prompt:
        if END_THINK not in output:
            return None
        output = output[output.index(END_THINK) + 1 :]
    sentences = re.findall(r"(?:w\d{3})+", str(request.options["structured_outputs"]))
    whole = [[*_tokens(sentence), EOS] for sentence in sentences]
    return {each[len(output)] for each in whole if each[:-1][: len(output)] == output}


def _tokens(words):
    return [int(number) for number in re.findall(r"\d{3}", words)]


def _constrained(request, output, reasoning):
    options, logits = request.options, raw_logits(request, output).copy()
    by_grammar = grammar_allows(request, output, reasoning)
    for allowed in (by_grammar, options.get("allowed_token_ids")):
        if allowed is not None:
            logits = only(logits, allowed)
    for *start, last in map(_tokens, options.get("bad_words", [])):
        if not start or output[-len(start) :] == start:
            logits[last] = -np.inf
    # A grammar that is finished ends the request, however short it is.
    if len(output) < options.get("min_tokens", 0) and by_grammar != {EOS}:
        logits[[EOS, *options.get("stop_token_ids", [])]] = -np.inf
    for token, bias in options.get("logit_bias", {}).items():
        logits[token] += bias
    # What the suite's own logits processor does.
    logits[options.get("extra_args", {}).get("banned", [])] = -np.inf
    return logits


def _penalised(logits, request, output):
    options = request.options
    seen, penalty = list({*request.prompt, *output}), options.get("repetition_penalty", 1)
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    for token, count in Counter(output).items():
        logits[token] -= count * options.get("frequency_penalty", 0)
        logits[token] -= options.get("presence_penalty", 0)
    return logits


def finish_reason(request, output):
    """Why the request ends with `output`, or None if it goes on."""
    options = request.options
    if trace := options.get("trace_decode_token_ids"):
        return "length" if len(output) == min(len(trace), options["max_tokens"]) else None
    stops = options.get("stop_token_ids", []) + ([] if options.get("ignore_eos") else [EOS])
    if output[-1] in stops or any(stop in _spoken(output) for stop in options.get("stop", [])):
        return "stop"
    if len(output) >= min(options.get("max_tokens", 16), MAX_MODEL_LEN - len(request.prompt)):
        return "length"
    if len(output) >= options.get("min_tokens", 0) and _repeats(options, output):
        return "repetition"
    return None


def _repeats(options, output):
    if (rule := options.get("repetition_detection")) is None:
        return False
    count, sizes = rule["min_count"], range(1, rule["max_pattern_size"] + 1)
    return any(output[-size * count :] == output[-size:] * count for size in sizes)


def _spoken(output):
    return text(*(token for token in output if token != EOS))


def text_until_stop(request, output):
    spoken = _spoken(output)
    for stop in request.options["stop"]:
        before, found, _ = spoken.partition(stop)
        spoken = before + (found if request.options.get("include_stop_str_in_output") else "")
    return spoken
