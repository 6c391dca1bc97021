"""What the grid limit's patch adds to a launch that fits, and to one that it splits."""

from collections.abc import Iterator

from benchmarks.contests import Batch, Contest, Release, suite
from benchmarks.targets import speedup


def contests(batch: Batch) -> Iterator[Contest]:
    release = Release("0.26.0rc1", batch.device)
    sample = release.function("vllm_ascend.worker.v2.sample.gumbel:gumbel_sample")

    def contest(drafts: int, how: str) -> Contest:
        step = batch.v2(drafts)
        logits = batch.logits(len(step.positions))
        inputs = (logits, step.expanded_idx_mapping, *batch.by_slot(), step.positions, False)
        work = f"gumbel_sample, {len(logits)} rows, {how}"
        return Contest("launch_grid", work, release, lambda: sample(*inputs))

    yield contest(0, "one launch")
    yield contest(7, "split")


SUITES = {"fixes": suite(contests)}
TARGETS = [speedup(0.95, "launch_grid")]
