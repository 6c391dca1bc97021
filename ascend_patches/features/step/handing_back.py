"""The step takes only what it knows. Any other step goes to the release, and is counted so."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable
from itertools import chain, starmap
from operator import is_
from typing import Any, TypeVar

from ascend_patches.core import runtime
from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Patch
from ascend_patches.features.step import rows
from ascend_patches.patching import kept, process

Entry = TypeVar("Entry", bound=Callable[..., Any])
# The reasons, as `status --live` and the metrics give them.
BATCH, LOGPROBS, MEMORY, START = "unknown batch", "logprobs", "too many rows", "start"
DRAFT_PROBABILITIES, PROCESSOR = "draft probabilities", "logits processor"
OPTION, OVERRIDE, SHORT_ROWS = "sampler option", "override", "small vocabulary"
NO_GAIN = "nothing to sort"

MOST_LOGPROBS = 1024
# A shorter row has nothing to gain. So other patches' small checks still reach the release's code.
SHORTEST_ROW = 512
_TRUSTED = ("vllm", "vllm_ascend", "ascend_patches", "torch", "torch_npu")
# What the release's step calls and ours does not, as a method or as a function of its module.
_BYPASSED = (
    *("sample", "_sample_random", "greedy_sample", "forward_native", "random_sample"),
    *("gumbel_sample", "apply_temperature", "apply_min_p", "apply_top_k_top_p", "get_top_k_top_p"),
    *("apply_sampling_params", "apply_sampling_constraints", "rejection_sample", "_verify"),
    *("compute_logprobs", "gather_logprobs", "compute_topk_scores", "_get_logprobs_tensors"),
)
# A sampler's attributes that may be set. Any other that is set is an option that we do not know.
_KNOWN = frozenset(
    [
        "training",
        "logprobs_mode",
        "pin_memory",
        "async_exponential_event",
        "top_k",
        "is_processed_logprobs_mode",
        "is_logits_logprobs_mode",
        "fly_entropy_threshold",
        "fly_entropy_top_k",
        "compute_nans",
        "req_states",
        "sampling_states",
        "penalties_state",
        "logit_bias_state",
        "bad_words_state",
        "logits_processors",
        "logprob_token_ids_state",
        "thinking_budget_state",
        "needs_logits_processing",
        "may_mask_logits",
        "sampler",
        "num_speculative_tokens",
        "num_speculative_steps",
        "use_flashinfer",
        "use_xpu_sampler",
    ]
)


class _Watch:
    """Looks at a sampler's parts again only when something in them has been replaced."""

    def __init__(self) -> None:
        self._pairs: list[tuple[Any, str]] = []
        self._seen: list[Any] = []
        self._reason = ""

    def reason(self, parts: tuple[Any, ...], with_options: int) -> str:
        now = self._state(parts)
        if len(now) != len(self._seen) or not all(map(is_, now, self._seen)):
            classes = [type(part) for part in parts]
            names = {base.__module__ for kind in classes for base in kind.__mro__}
            owners = [*classes, *(sys.modules[name] for name in names if name.startswith("vllm"))]
            self._pairs = [(o, name) for o in owners for name in _BYPASSED if hasattr(o, name)]
            self._seen, self._reason = self._state(parts), self._judge(parts, with_options)
        return self._reason

    def _state(self, parts: tuple[Any, ...]) -> list[Any]:
        return [*starmap(getattr, self._pairs), *chain(*[part.__dict__.values() for part in parts])]

    def _judge(self, parts: tuple[Any, ...], with_options: int) -> str:
        own = [value for part in parts for value in vars(part).values() if inspect.isroutine(value)]
        for code in (*map(type, parts), *starmap(getattr, self._pairs), *own):
            if strangers := [name for name in _modules_of(code) if not _is_trusted(name)]:
                return _told(OVERRIDE, f"{strangers[0]} has code inside the sampler")
        for name, value in chain(*(vars(part).items() for part in parts[:with_options])):
            is_off = value is None or (isinstance(value, int | float | str) and not value)
            if not (is_off or name in _KNOWN or name.startswith("_") or inspect.isroutine(value)):
                return _told(OPTION, f"the sampler has {name} set")
        if os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0":
            return _told(OPTION, "VLLM_BATCH_INVARIANT is set")
        return ""


class _SitePatches(list[str]):
    """Those of a site's registry that lie inside a sampler."""


def counted_apart(entry: Entry) -> Entry:
    """The entry's calls count only where it says so, with `runtime.count_call`."""
    entry.counts_itself = True  # type: ignore[attr-defined]
    return entry


def reason_in(*parts: Any, options: int = 1) -> str:
    """Why a sampler with these parts is the release's to run. The first `options` hold options."""
    manager = process.manager()
    if (theirs := kept.find(manager, _SitePatches)) is None:
        theirs = kept.put(manager, _SitePatches(_site_patches(manager.patches)))
    if any(map(manager.is_serving, theirs)):
        return OVERRIDE
    return kept.of(parts[0], _Watch).reason(parts, options)


def reason_of(count: int, vocab: int, logits: Any, logprobs: int | None) -> str:
    if logits.shape != (count, vocab) or not count or logits.stride(1) != 1:
        return BATCH
    if logprobs is not None and not 0 <= logprobs <= min(vocab, MOST_LOGPROBS):
        return LOGPROBS
    return SHORT_ROWS if vocab < SHORTEST_ROW else ""


def no_gain(has_filter: bool, vocab: int) -> str:
    """With no sort, the release takes fewer calls than torch, unless its noise is the host's."""
    gains = has_filter or rows.uses_kernels(vocab) or runtime.profile.name == "310p"
    return "" if gains else NO_GAIN


def _site_patches(patches: Iterable[Patch]) -> list[str]:
    return [
        patch.id
        for patch in patches
        if patch.source != loader.BUILT_IN
        and any("sample" in target.symbol.module for target in patch.targets)
    ]


def _modules_of(code: Callable[..., object]) -> list[str]:
    """Of a function and all that it wraps. `functools.wraps` copies `__module__`, not globals."""
    if inspect.isclass(code):
        return [code.__module__]
    layers: list[object] = []

    def note(outer: object) -> bool:
        layers.append(outer)
        return False

    layers.append(inspect.unwrap(code, stop=note))
    return [getattr(f, "__globals__", {}).get("__name__") or type(f).__module__ for f in layers]


def _is_trusted(module: str) -> bool:
    return module.partition(".")[0] in _TRUSTED


def _told(reason: str, detail: str) -> str:
    runtime.logger.info("ascend_patches: the release's own step serves, since %s.", detail)
    return reason
