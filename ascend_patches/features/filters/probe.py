from functools import partial

from ascend_patches.features.filters import check
from ascend_patches.harness.probe import REPEATS, Model, Probe


def _compare(apply: check.Filter, model: Model) -> None:
    repeats = 1 if model.device.type == "cpu" else REPEATS
    check.compare(apply, 2, model.vocab, "top-k and top-p", model.device, repeats)


PROBES = {
    "v1_top_k_top_p": Probe({"v1"}, partial(_compare, check.of_vllm_ascend)),
    "v2_top_k_top_p": Probe({"v2"}, partial(_compare, check.of_vllm)),
}
