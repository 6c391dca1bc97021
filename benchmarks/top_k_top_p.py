"""Our filter, beside each one that it replaces."""

from collections.abc import Iterator

from benchmarks.contests import Batch, Contest, Release, suite
from benchmarks.targets import speedup

_OPS = "vllm.v1.sample.ops"


def contests(batch: Batch) -> Iterator[Contest]:
    fresh, metadata = batch.logits(batch.count), batch.v1().metadata
    logits = fresh.clone()
    # vLLM imports it under a condition, which `Peer` does not follow.
    symbol = f"{_OPS}.topk_topp_triton:apply_top_k_top_p_triton"
    kernel = Release("0.26.0rc1", batch.device).function(symbol)

    def contest(patch: str, symbol: str, original: str, *, triton: bool = False) -> Contest:
        names = {"HAS_TRITON": triton, "apply_top_k_top_p_triton": kernel}
        release = Release("0.26.0rc1", batch.device, **names)
        apply = release.function(symbol)
        return Contest(
            patch, original, release,
            lambda: apply(logits, metadata.top_k, metadata.top_p), lambda: logits.copy_(fresh),
        )  # fmt: skip

    symbol = "vllm_ascend.sample.sampler:_apply_top_k_top_p_pytorch"
    yield contest("v1_top_k_top_p", symbol, "vllm-ascend's torch filter")
    symbol = f"{_OPS}.topk_topp_sampler:apply_top_k_top_p"
    yield contest("v2_top_k_top_p", symbol, "vLLM's torch filter")
    yield contest("v2_top_k_top_p", symbol, "vLLM's kernel", triton=True)


SUITES = {"fixes": suite(contests)}
# Ascend's compiler rejects vLLM's kernel, so that has no target.
TARGETS = [
    speedup(0.95, "v1_top_k_top_p"),
    speedup(0.95, "v2_top_k_top_p", work="vLLM's torch filter"),
]
