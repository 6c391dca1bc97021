from ascend_patches.core import runtime
from ascend_patches.features.launch_grid.check import number
from ascend_patches.harness.probe import REPEATS, Model, Probe


def _compare(model: Model) -> None:
    runtime.count_call("launch_grid")
    for _ in range(1 if model.device.type == "cpu" else REPEATS):
        number((3, 3) if model.device.type == "cpu" else (440, 149), model.device)


PROBES = {"launch_grid": Probe(set(), _compare)}
