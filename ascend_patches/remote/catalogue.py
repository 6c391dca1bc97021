"""Every probe, in the order in which they run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ascend_patches.errors import PatchError, suggest
from ascend_patches.remote.messages import CHAT, COMPLETIONS
from ascend_patches.remote.probes import crowds, draws, endings, greedy, logprobs, texts
from ascend_patches.remote.survey import Survey
from ascend_patches.remote.trials import Round


@dataclass(frozen=True)
class Probe:
    name: str
    play: Callable[[Survey], Round]
    right: str  # what "right" means
    needs: tuple[str, ...] = ("greedy",)  # probes that must be right, or it would take their blame
    # The patches whose entries name no `options`, or whose fault shows in a plain request.
    patches: tuple[str, ...] = ()
    # For a field that only some releases have: the routes that can be used.
    routes: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()  # other options that it sets, whose patches are beside the point
    despite: tuple[str, ...] = ()  # needs without which it cannot pass, but can still find a fault


_BEST = "each token is the best once the option has acted"
_FIT = "the draws stay in the computed set, and their counts fit"
_ENDS = "each answer ends where it must"
_DRAWN = ("greedy", "temperature")
_HISTORY = ("v1_async_history",)
_SHARDS = ("v1_reduce_sample",)
_BOTH = (COMPLETIONS, CHAT)


def _greedy(option: str, *patches: str, needs: tuple[str, ...] = ("greedy",)) -> Probe:
    return Probe(option, greedy.one_option(option), _BEST, needs, patches)


def _filter(option: str) -> Probe:
    return Probe(option, draws.filtered(option), _FIT, _DRAWN, despite=("temperature",))


PROBES = (
    Probe("greedy", greedy.no_option, "with no option, each token is the best", (), _SHARDS),
    Probe("max_tokens", endings.max_tokens, _ENDS, ()),
    Probe("stop_token_ids", endings.stop_token_ids, _ENDS, ("max_tokens",)),
    Probe("ignore_eos", endings.ignore_eos, "an answer runs past the end token", ("max_tokens",)),
    Probe("stop", endings.stop, "text and tokens end at the first stop string", (), ("stops",)),
    Probe(
        "repetition_detection",
        endings.repetition_detection,
        _ENDS,
        ("max_tokens",),
        routes=(COMPLETIONS,),
    ),
    _greedy("min_tokens", needs=("greedy", "stop_token_ids")),
    _greedy("logit_bias", *_SHARDS),
    Probe("bad_words", texts.bad_words, "no banned word appears", (), _HISTORY, routes=_BOTH),
    Probe(
        "thinking_token_budget",
        texts.thinking_token_budget,
        "the thinking ends at its budget",
        (),
        routes=_BOTH,
    ),
    Probe("temperature", draws.temperature, "the counts of the draws fit", patches=_SHARDS),
    Probe("n", draws.n, "as many answers come, each drawn by itself", _DRAWN),
    _filter("min_p"),
    Probe(
        "watermarking",
        draws.watermarking,
        "the server writes no watermark, and the option changes nothing",
        _DRAWN,
        routes=(COMPLETIONS,),
    ),
    # Each of the rest is known to kill some unpatched engine. Those that kill most are last.
    _filter("top_k"),
    _filter("top_p"),
    Probe("top_k_with_top_p", draws.filtered("top_k", "top_p"), _FIT, ("top_k", "top_p")),
    _greedy("allowed_token_ids", *_SHARDS),
    Probe(
        "seed",
        crowds.seed,
        "a seed repeats, alone and in a crowd; two differ",
        _DRAWN,
        tools=("allowed_token_ids",),
    ),
    Probe("logprobs", logprobs.values, "they agree with each other", (), _SHARDS),
    Probe("logprobs_mode", logprobs.mode, "they are {mode}", ("logprobs", "temperature")),
    Probe(
        "logprob_token_ids",
        logprobs.chosen,
        "the chosen ids come, with their values",
        ("logprobs",),
        routes=(COMPLETIONS,),
    ),
    _greedy("presence_penalty", *_HISTORY),
    _greedy("frequency_penalty", *_HISTORY),
    _greedy("repetition_penalty", *_HISTORY),
    Probe("mixes", greedy.mixes, "several options act together"),
    Probe("structured_outputs", texts.structured_outputs, "each answer fits its grammar"),
    Probe("prompt_logprobs", logprobs.of_prompt, "values and ranks agree", ("logprobs",)),
    Probe(
        "isolation",
        crowds.isolation,
        "no request changes another",
        patches=("v1_allowed_tokens", "v1_bad_words", "v1_rejection_penalties", "v1_logprobs"),
    ),
    Probe(
        "odd_requests",
        crowds.odd_requests,
        "none harms the engine, and invalid ones are refused",
        (),
        ("request_checks",),
    ),
)


def selected(names: Sequence[str]) -> list[Probe]:
    """With the probes that they need. No name means all."""
    known = [probe.name for probe in PROBES]
    for name in names:
        if name not in known:
            raise PatchError(f"there is no probe {name!r}. {suggest(name, known)}")
    wanted = set(names or known)
    for probe in reversed(PROBES):
        if probe.name in wanted:
            wanted.update(probe.needs)
    return [probe for probe in PROBES if probe.name in wanted]
