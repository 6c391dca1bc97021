"""What both V2 samplers share: a batch of some of the requests, which go by slot."""

from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ascend_patches.device.tensors import upload_all
from ascend_patches.features.step.options import Array, rows_of


class Part(SimpleNamespace):
    """The fields of an `InputBatch` that samplers read, for some of its `requests`."""

    def __init__(self, batch: Any, requests: Array) -> None:
        starts, slots = batch.cu_num_logits_np, batch.idx_mapping_np[requests]
        sizes = starts[requests + 1] - starts[requests]
        own = np.concatenate([[0], sizes.cumsum()]).astype(np.int32)
        depths = (np.arange(own[-1]) - own[:-1].repeat(sizes)).astype(np.int32)
        arrays = (requests, rows_of(requests, starts), slots, slots.repeat(sizes), depths, own)
        picks, self.rows, *tensors = upload_all(batch.seq_lens.device, *arrays)
        self.idx_mapping, self.expanded_idx_mapping, self.expanded_local_pos = tensors[:3]
        self.idx_mapping_np, self.cu_num_logits_np, self.cu_num_logits = slots, own, tensors[3]
        self.num_reqs, self._whole, self.requests, self._picks = len(slots), batch, requests, picks

    @cached_property
    def logits_indices(self) -> Any:
        return self._whole.logits_indices.index_select(0, self.rows)

    def __getattr__(self, name: str) -> Any:
        whole = getattr(self._whole, name)
        if name == "seq_lens":
            return whole.index_select(0, self._picks)
        by_request = ("seq_lens_np", "prefill_len_np", "seq_lens_cpu_upper_bound")
        return whole[self.requests] if name in by_request else whole

    def by_row(self, output: Any) -> Tensor:
        """A rejection sampler's tokens, one a row, with -1 after each request's last."""
        tokens, sizes = output.sampled_token_ids, np.diff(self.cu_num_logits_np)
        places = np.arange(tokens.shape[1], dtype=np.int32)
        nth, cells = upload_all(tokens.device, places, np.flatnonzero(places < sizes[:, None]))
        said = torch.where(nth < output.num_sampled[:, None], tokens, -1)
        return said.flatten().index_select(0, cells)
