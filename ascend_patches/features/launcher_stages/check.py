"""The last stage sends its tokens only where another stage waits for them."""

from functools import partial
from types import SimpleNamespace

import torch

from ascend_patches.harness.checks import Check, assert_equal, listed
from ascend_patches.harness.replacing import replaced


def _sends(times: int, all_stages_sample: bool, device: torch.device) -> None:
    from vllm.distributed import parallel_state
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    sent: list[torch.Tensor] = []
    runner = SimpleNamespace(
        broadcast_pp_output=all_stages_sample, _is_all_reqs_chunked_prefill=lambda: False
    )
    stages = SimpleNamespace(is_last_rank=True, rank=1, device_group=None)
    with (
        replaced(parallel_state, "_PP", stages),
        replaced(torch.distributed, "broadcast", lambda tokens, **_: sent.append(tokens)),
    ):
        GPUModelRunner._pp_broadcast_prev_sampled_token_ids(runner, torch.ones(1, 1, device=device))
    assert_equal(len(sent), times)


_CASES = {
    "every stage samples": partial(_sends, 0, True),
    "only the last stage samples": partial(_sends, 1, False),
}
CHECKS = {"v1_launcher_stages": Check(listed(_CASES))}
