"""Penalties over vLLM's per-slot counts, visiting only the tokens that a request has seen."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ascend_patches.core import runtime
from ascend_patches.device import backend
from ascend_patches.device.tensors import penalise, put_columns, upload
from ascend_patches.features.history.slots import Histories, Step, suits_kernels

OPERATION = "v2_penalties"
_KERNELS = f"{__package__}.kernels"
_SMALLEST_LIST = 64
# The copy costs a launch. Until the next, a request's last program takes all of its new tokens.
_STEPS_BETWEEN_SETTLING = 16
# These bound the scratch memory of an admission, and of a step in torch.
_ADMITTED_AT_ONCE = 64
_ELEMENTS_AT_ONCE = 1 << 22


class SlotPenalties:
    """Fills and reads `prompt_bits [slots, vocab / 32]` and `counts [slots, vocab]`.

    The owner of those tables adds each sampled token to `counts` and to the history. They stay
    complete in the owner's own format, so it can take over again at any step.
    """

    def __init__(
        self,
        histories: Histories,
        prompt_bits: torch.Tensor,
        counts: torch.Tensor,
        sparse_share: float | None = None,
    ) -> None:
        self._histories, self._prompt_bits, self._counts = histories, prompt_bits, counts
        self._vocab = counts.shape[1]
        share = runtime.profile.tiling.sparse_share if sparse_share is None else sparse_share
        self._capacity = max(int(self._vocab * share) // 16 * 16, _SMALLEST_LIST)
        with torch.inference_mode(False):
            self._strengths = counts.new_tensor([[1, 0, 0]] * len(counts), dtype=torch.float32)
        self._columns: tuple[np.ndarray[Any, Any], ...] = tuple(
            np.full(len(counts), neutral) for neutral in (1, 0, 0)
        )
        self._strengths_are_stale = False
        self._steps = 0

    def set_strengths(self, *columns: np.ndarray[Any, Any]) -> None:
        """Take every slot's repetition, frequency and presence penalties, when next needed."""
        self._columns, self._strengths_are_stale = columns, True

    def admit(self, slots: Iterable[int], prompt_lens: torch.Tensor) -> None:
        """Forget what the slots held, and count their new histories."""
        if distinct := list(set(slots)):
            backend.run(OPERATION, self._admit_triton, self._admit_torch, distinct, prompt_lens)

    def apply(self, logits: torch.Tensor, step: Step, requests: int) -> None:
        if self._strengths_are_stale:
            self._strengths.copy_(self._upload([]).view(-1, 3))
            self._strengths_are_stale = False
        if suits_kernels(logits, step, self._vocab):
            backend.run(OPERATION, self._apply_triton, self._apply_torch, logits, step, requests)
        elif logits.numel():
            self._apply_torch(logits, step, requests)

    @cached_property
    def _lists(self) -> torch.Tensor:
        header = backend.kernels(f"{_KERNELS}.v2_layout").LIST.value
        with torch.inference_mode(False):
            return self._counts.new_zeros((len(self._counts), header + self._capacity))

    @cached_property
    def _launch(self) -> Any:
        tables = (self._strengths, self._prompt_bits, self._counts, self._lists)
        return backend.kernels(f"{_KERNELS}.v2_step").prepare(*self._histories, *tables)

    @cached_property
    def _settle(self) -> Any:
        return backend.kernels(f"{_KERNELS}.v2_layout").settler(self._lists)

    @cached_property
    def _admission(self) -> Any:
        kernels = backend.kernels(f"{_KERNELS}.v2_admission")
        at_once = min(len(self._counts), _ADMITTED_AT_ONCE)
        columns, tiles = kernels.scratch_widths(self._vocab)
        with torch.inference_mode(False):
            flags = self._counts.new_empty((at_once, columns), dtype=torch.int8)
            sizes = self._counts.new_empty((at_once, tiles))
        tables = (self._strengths, self._prompt_bits, self._counts, self._lists)
        return kernels.prepare(*self._histories, *tables, flags, sizes)

    def _upload(self, slots: list[int]) -> torch.Tensor:
        """All strengths and then the slots, in one copy: a copy costs as much as two launches."""
        end = 3 * len(self._columns[0])
        packed = np.empty(end + len(slots), np.float32)
        packed[0:end:3], packed[1:end:3], packed[2:end:3] = self._columns
        packed[end:] = slots
        return upload(packed, self._counts.device)

    def _admit_triton(self, slots: list[int], prompt_lens: torch.Tensor) -> None:
        joins, first = self._upload(slots), 3 * len(self._columns[0])
        for done in range(0, len(slots), _ADMITTED_AT_ONCE):
            count = min(len(slots) - done, _ADMITTED_AT_ONCE)
            self._admission(joins, first + done, count, prompt_lens)
        self._strengths_are_stale = False

    def _apply_triton(self, logits: torch.Tensor, step: Step, requests: int) -> None:
        self._launch(logits, *step, requests)
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_SETTLING == 0:
            self._settle()

    def _admit_torch(self, slots: list[int], prompt_lens: torch.Tensor) -> None:
        histories, total_lens = self._histories
        for slot in slots:
            tokens = histories[slot, : int(total_lens[slot])].cpu().numpy()
            prompt, output = (
                part[(part >= 0) & (part < self._vocab)]
                for part in np.split(tokens, [int(prompt_lens[slot])])
            )
            prompted = np.bincount(prompt, minlength=self._prompt_bits.shape[1] * 32) > 0
            bits = np.packbits(prompted, bitorder="little").view(np.int32)
            counts = np.bincount(output, minlength=self._vocab).astype(np.int32)
            self._prompt_bits[slot] = upload(bits, self._counts.device)
            self._counts[slot] = upload(counts, self._counts.device)

    def _apply_torch(self, logits: torch.Tensor, step: Step, requests: int) -> None:
        """Visit a token once for each time it occurs: every visit writes the same value."""
        device, vocab = logits.device, min(logits.shape[1], self._vocab)
        slots, inputs, depths = (tensor.long() for tensor in step)
        totals = torch.where(slots < 0, 0, self._histories.lengths[slots]).long()
        # Only the device knows the lengths, so this is the back end's one wait in a step.
        longest, deepest = torch.stack((totals, depths)).float().amax(1).long().tolist()
        rows, back = torch.arange(len(slots), device=device), torch.arange(deepest, device=device)
        drafts = inputs[(rows[:, None] - back).clamp(min=0)]
        drafts = torch.where((back < depths[:, None]) & (slots[:, None] >= 0), drafts, -1)
        longest = max(longest, 1)
        histories = self._histories.tokens[:, :longest].to(device)
        at_once = max(_ELEMENTS_AT_ONCE // longest, 1)
        for start in range(0, len(slots), at_once):
            part = slice(start, start + at_once)
            known = torch.arange(longest, device=device) < totals[part, None]
            tokens = torch.cat((torch.where(known, histories[slots[part]], -1), drafts[part]), 1)
            columns = tokens.clamp(0, vocab - 1)
            counts = self._counts.view(-1)[slots[part, None] * self._vocab + columns].float()
            for draft in drafts[part].unbind(1):
                counts += (columns == draft[:, None]).float()
            strengths = self._strengths[slots[part]].split(1, 1)
            before, seen = logits[part].gather(1, columns), columns == tokens
            after = penalise(before, counts, seen, *strengths)
            put_columns(logits[part], torch.where(seen, columns, -1), after)
