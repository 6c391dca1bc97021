"""For each probe, a fault that a server could have: a change to the request, on its way in."""


def _change(field, new, only_if=lambda request: True):
    def change(request):
        if (value := getattr(request, field, None)) and only_if(request):
            setattr(request, field, new(value))

    return change


def _drop(field, only_if=lambda request: True):
    return _change(field, lambda value: type(value)(), only_if)


def _unset(field):
    return _change(field, lambda value: None)


def _is_long(request):
    """The answers of one token stay right, since every probe is judged against them."""
    return request.max_tokens > 1


def _has_another_option(request):
    names = ("min_tokens", "allowed_token_ids", "presence_penalty", "frequency_penalty")
    return any(getattr(request, name) for name in names)


def _draw_at_random(request):
    if _is_long(request):
        request.temperature = request.temperature or 1.5


def _keep_real_ids(request):
    ids = (request.logit_bias or {}).items()
    request.logit_bias = {token: bias for token, bias in ids if int(token) >= 0}


def _leak(request, last={}):  # noqa: B006
    """A plain request takes over the allowed ids of the one before."""
    left, last["ids"] = last.get("ids"), request.allowed_token_ids
    if _is_long(request) and not request.allowed_token_ids and not request.temperature:
        request.allowed_token_ids = left


BREAKS = {
    "greedy": _draw_at_random,
    "max_tokens": _change("max_tokens", lambda count: count + (count == 3)),
    "stop_token_ids": _drop("stop_token_ids"),
    "ignore_eos": _drop("ignore_eos"),
    "stop": _change("stop", lambda stops: stops[:1]),
    "repetition_detection": _unset("repetition_detection"),
    "min_tokens": _change("min_tokens", lambda count: count - 1),
    "logit_bias": _change("logit_bias", lambda bias: {t: -abs(b) / 9 for t, b in bias.items()}),
    "bad_words": _change(
        "bad_words", lambda words: [f"{word}w001" for word in words], lambda r: r.max_tokens > 1
    ),
    "thinking_token_budget": _change("thinking_token_budget", lambda budget: budget * 2 - 1),
    "temperature": _change("temperature", lambda value: 2 * value),
    "n": _change("n", lambda count: max(count - 1, 1)),
    "min_p": _drop("min_p"),
    "seed": _unset("seed"),
    "top_k": _change("top_k", lambda k: k + 1),
    "top_p": _change("top_p", lambda p: min(p + 0.25, 1)),
    "top_k_with_top_p": _change("top_p", lambda p: 1, lambda request: request.top_k),
    "allowed_token_ids": _unset("allowed_token_ids"),
    "logprobs": _change("logprobs", lambda count: count - 1, _is_long),
    "logprob_token_ids": _unset("logprob_token_ids"),
    "presence_penalty": _drop("presence_penalty"),
    "frequency_penalty": _drop("frequency_penalty"),
    "repetition_penalty": _change("repetition_penalty", lambda value: 1),
    "mixes": _drop("logit_bias", _has_another_option),
    "structured_outputs": _unset("structured_outputs"),
    "prompt_logprobs": _change("prompt_logprobs", lambda count: 0),
    "isolation": _leak,
    "odd_requests": _keep_real_ids,
}
