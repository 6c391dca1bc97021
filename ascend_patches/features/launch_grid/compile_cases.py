from ascend_patches.device.shapes import CompileCases, ints
from ascend_patches.features.launch_grid import kernels


def cases() -> CompileCases:
    yield "probe", kernels.apply, (ints(440, 149),)
