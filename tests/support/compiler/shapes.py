"""Stands for a tensor in the offline compile, which has no torch."""

from types import SimpleNamespace


class Shape:
    device = SimpleNamespace(type="npu", index=0)

    def __init__(self, dtype, *shape):
        self.dtype, self.shape = dtype, shape

    def get_device(self):
        return 0

    def data_ptr(self):
        return 0
