"""The contenders for a whole step: each release's real sampler classes, run from their source."""

import functools
import sys
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from triton.language.extra import libdevice

from ascend_patches.core.facts import Facts, base_release
from ascend_patches.core.gates import targets_of
from ascend_patches.core.profiles import PROFILES
from ascend_patches.core.registry import loader
from ascend_patches.harness import host_memory
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import V2Driver
from ascend_patches.patching.binding import Binding
from benchmarks.contests import _get_element
from benchmarks.peers import Peer

_V2, _ASCEND_V2 = "vllm.v1.worker.gpu", "vllm_ascend.worker.v2.sample"
_RELEASES = {"v1": ("0.26.0", "0.26.0rc1"), "v2": ("0.35.0", "0.35.0rc1")}
_OURS = {
    "v1": ("v1_step", "v1_penalties", "v1_rejection_penalties", "v1_top_k_top_p"),
    "v2": ("v2_step", "v2_penalties"),
}
_ASCEND_V1 = {
    "vllm.v1.sample.sampler:Sampler": "vllm_ascend.sample.sampler:AscendSampler",
    "vllm.v1.sample.rejection_sampler:RejectionSampler": (
        "vllm_ascend.sample.rejection_sampler:AscendRejectionSampler"
    ),
}


class _Off:
    """A configuration in which nothing is turned on."""

    def __init__(self, **known: Any) -> None:
        vars(self).update(known)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return False


class _Silent:
    """A logger that costs a peer no time, which a mock would."""

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


class _Parameters(_Off):
    @property
    def bad_words_token_ids(self) -> Any:
        return self._bad_words_token_ids


def _parameters(**given: Any) -> Any:
    """SamplingParams would bring a tokenizer and msgspec with it."""
    defaults = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "min_tokens": 0, "all_stop_token_ids": ()}
    unset = ("seed", "logprobs", "logprob_token_ids", "thinking_token_budget", "structured_outputs")
    kind = _SAMPLING_TYPE.RANDOM if given["temperature"] else _SAMPLING_TYPE.GREEDY
    return _Parameters(**dict.fromkeys(unset) | defaults | given, sampling_type=kind)


_SAMPLING_TYPE = SimpleNamespace(GREEDY=0, RANDOM=1, RANDOM_SEED=2)
# Only other platforms and options reach these, and they would bring all of vLLM with them.
_NEVER_CALLED = (
    *("torch_npu", "rocm_aiter_ops", "ops", "get_tp_group", "flashinfer_sample", "xpu_sample"),
    *("PoolingParams", "PoolingMetadata", "PoolingStates", "LoRARequest", "GPUWatermarkSampler"),
    *("TraceReplayState", "SamplingMaskTensors", "_skip_aiter_sampler_on_gfx1250"),
)
_RULES = _Off(posterior_threshold=0.9, posterior_alpha=0.4)
_ASCEND_CONFIG = _Off(rejection_sampler_config=_RULES)


def _names(device: torch.device) -> dict[str, Any]:
    streams, on_gpu = torch.get_device_module(device), device.type == "cuda"
    side = streams.Stream()
    stream = SimpleNamespace(wait_stream=lambda other: None)
    torch.npu = streams if on_gpu else SimpleNamespace(current_stream=lambda: stream)  # type: ignore[attr-defined]
    if not on_gpu:
        torch.Tensor.record_stream = lambda *stream: None  # type: ignore[method-assign]
    platform = mock.Mock(simple_compile_backend="inductor" if on_gpu else "eager")
    for kind in ("cuda", "cpu", "rocm", "xpu"):
        setattr(platform, f"is_{kind}", lambda: False)
    return {
        "logger": _Silent(),
        "tldevice": libdevice,
        "SamplingType": _SAMPLING_TYPE,
        "MultiGroupBlockTable": mock.Mock(),
        "current_platform": platform,
        "envs": _Off(VLLM_MAX_NUM_BAD_WORDS=128, VLLM_MAX_BAD_WORDS_TOTAL_TOKENS=1024),
        "flashinfer_sampler_supported": lambda: False,
        "xpu_sampler_supported": lambda: False,
        "num_compute_units": lambda *index: 132,
        "global_stream": lambda: side,
        "npu_stream_switch": streams.stream if on_gpu else nullcontext,
        "get_ascend_config": lambda: _ASCEND_CONFIG,
        "get_ascend_device_type": lambda: None,
        "get_element": _get_element,
        "vllm_version_is": lambda release: release == "0.26.0",
        **dict.fromkeys(_NEVER_CALLED, mock.Mock(side_effect=AssertionError)),
    }


def _ascend_v2_names(names: dict[str, Any]) -> dict[str, Any]:
    """What vllm-ascend puts in place of vLLM's functions. Its draft check needs the chip."""
    ascend = Peer(names, vllm=_RELEASES["v2"][0], vllm_ascend=_RELEASES["v2"][1])
    symbols = {
        "apply_top_k_top_p": f"{_ASCEND_V2}.apply_top_k_top_p:_apply_top_k_top_p_pytorch",
        "apply_penalties": f"{_ASCEND_V2}.penalties:apply_penalties",
        "gumbel_sample": "vllm_ascend.ops.triton.sample.categorical_sample:categorical_sample",
    }
    return {name: ascend.get(symbol) for name, symbol in symbols.items()}


class Contender:
    """`who` is vllm, vllm-ascend, or ours: vllm-ascend with our patches."""

    def __init__(self, runner: str, who: str, device: torch.device) -> None:
        self.runner, self.who, self.device = runner, who, device
        vllm, ascend = _RELEASES[runner]
        names = _names(device)
        if runner == "v2" and who != "vllm":
            names |= _ascend_v2_names(names)
        # vLLM's CUDA operator is compiled code. On Ascend it takes this torch path too.
        plain = "vllm._custom_ops:apply_repetition_penalties_torch"
        names["apply_repetition_penalties_cuda"] = (
            Peer(vllm=vllm).get(plain) if runner == "v1" else None
        )
        self.peer = Peer(names, vllm=vllm, vllm_ascend=ascend)
        if who == "ours":
            self.driver([Request(drafts=[1])], 64)
            self._patch(Facts(base_release(vllm, ""), PROFILES["910b"], base_release(ascend, "")))

    def find(self, symbol: str) -> Any:
        name = symbol.partition(":")[2]
        if name == "SamplingParams":
            return _parameters
        if name == "get_current_vllm_config":
            return lambda: _Off(reasoning_config=None)
        if name == "SpeculativeConfig":
            return SimpleNamespace(__dataclass_fields__=_SPECULATIVE)
        if name == "build_logitsprocs":
            return lambda *settings: None
        return self.peer.get(symbol if self.who == "vllm" else _ASCEND_V1.get(symbol, symbol))

    def driver(self, requests: list[Request], vocab: int) -> Any:
        kind = V1Driver if self.runner == "v1" else V2Driver
        with mock.patch.object(host_memory, "shared_with", host_memory.unpinned):
            return kind(requests, vocab, self.device, self.find)

    def _patch(self, facts: Facts) -> None:
        self.peer.get("vllm.v1.outputs:LogprobsTensors")
        config = SimpleNamespace(model_config=SimpleNamespace(dtype=torch.bfloat16))
        modules: dict[str, Any] = {
            **self.peer.modules,
            "vllm.config": SimpleNamespace(vllm=SimpleNamespace(_current_vllm_config=config)),
            "vllm.platforms": SimpleNamespace(current_platform=_Off(device_type=self.device.type)),
            "vllm_ascend.ascend_config": _Off(get_ascend_config=lambda: _ASCEND_CONFIG),
        }
        for name in self.peer.modules:
            package = name.rpartition(".")[0]
            modules.setdefault(package, ModuleType(package))
        sys.modules.update(modules)
        for entry in loader.load():
            for target in targets_of(entry, facts) if entry.id in _OURS[self.runner] else ():
                owner: Any = self.peer.modules.get(target.symbol.module)
                if hasattr(owner, target.symbol.path.partition(".")[0]):
                    Binding(entry.id, target).bind()


_SPECULATIVE = {
    name: SimpleNamespace(default=None)
    for name in (
        *("enable_adaptive_verification", "rejection_sample_method"),
        *("fly_entropy_threshold", "fly_entropy_top_k"),
    )
}
contender = functools.cache(Contender)
