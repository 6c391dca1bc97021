import math
from functools import partial

from ascend_patches.features.penalties import crossover
from ascend_patches.features.penalties.check import V2PenaltiesDriver
from ascend_patches.features.penalties.reference import penalties
from ascend_patches.harness import scenarios, trials
from ascend_patches.harness.driver import Driver
from ascend_patches.harness.probe import Model, Probe
from ascend_patches.harness.v1 import V1DraftDriver, V1Driver


def _probe(when: set[str], driver: type[Driver]) -> Probe:
    return Probe(
        when,
        partial(trials.compare, driver, scenarios.penalised, penalties),
        partial(trials.workload, driver, scenarios.penalised),
        release_may_serve=True,
        tune=_tune if "v2" in when else None,
    )


def _tune(model: Model) -> dict[str, float]:
    measured = crossover.measure(model.device, model.vocab, requests=32, repeats=9)
    if measured is None:
        return {}
    # Each share is another binary, so noise must not choose it. Round towards the dense sweep.
    return {"sparse_share": 2.0 ** math.floor(math.log2(measured.sparse_share or 1 / 512))}


PROBES = {
    "v1_penalties": _probe({"v1"}, V1Driver),
    "v1_rejection_penalties": _probe({"v1", "drafts"}, V1DraftDriver),
    "v2_penalties": _probe({"v2"}, V2PenaltiesDriver),
}
