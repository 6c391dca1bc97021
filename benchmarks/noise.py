"""The fixes to V1's random draws."""

from collections.abc import Iterator

from benchmarks.contests import Batch, Contest, Release, suite
from benchmarks.targets import speedup


def contests(batch: Batch) -> Iterator[Contest]:
    release, probs = Release("0.23.0", batch.device), batch.logits(batch.count).fill_(1)
    sample = release.function("vllm_ascend.sample.sampler:random_sample")
    work = f"random_sample, {batch.count} rows"
    yield Contest(
        "v1_noise_stream", work, release, lambda: sample(probs, {}), lambda: probs.fill_(1)
    )
    on_host = release.function("vllm_ascend._310p.sample.sampler:_random_sample_310p")
    seeded = batch.v1(seeded=4).metadata.generators
    work = f"the 310P's sampler, {len(seeded)} seeded rows"
    yield Contest("v1_seeded_310p", work, release, lambda: on_host(probs[: len(seeded)], seeded))


SUITES = {"fixes": suite(contests)}
TARGETS = [speedup(0.95, "v1_noise_stream"), speedup(0.95, "v1_seeded_310p")]
