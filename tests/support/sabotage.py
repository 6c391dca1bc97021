"""Makes our kernels misbehave, as a faulty chip or compiler would."""

import itertools
import time
from unittest import mock


def wrong(logits, launch):
    logits[0, 0] += 1


def wrong_on_its_tenth_launch(logits, launch):
    logits[0, 0] += launch == 10


def writes_a_neighbours_row(logits, launch):
    """The row after its last, where the tensor that it was cut from has one."""
    place = logits.storage_offset() + len(logits) * logits.stride(0)
    if place < logits.untyped_storage().nbytes() // logits.element_size():
        logits.as_strided((1,), (1,), place).fill_(7)


def slow(logits, launch):
    time.sleep(0.05)


def never_returns(logits, launch):
    print("hanging", flush=True)
    time.sleep(3600)


def sabotaged(fault, when=lambda: True, kernel="penalise", argument=0):
    """A context in which `fault` follows each launch of `kernel`, and gets that `argument`."""
    from ascend_patches.device.launch import Launcher

    launch, launches = Launcher.__call__, itertools.count(1)

    def launch_badly(launcher, programs, *leading):
        launch(launcher, programs, *leading)
        if launcher._kernel.fn.__name__.startswith(kernel) and when():
            fault(leading[argument], next(launches))

    return mock.patch.object(Launcher, "__call__", launch_badly)
