"""Penalties over vLLM's per-slot counts, visiting only the tokens that a request has seen."""

from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from ascend_patches.core import runtime
from ascend_patches.device import backend
from ascend_patches.device.tensors import edit_columns, penalise, upload
from ascend_patches.features.history.slots import Histories, Step, suits_kernels

OPERATION = "v2_penalties"
_KERNELS = f"{__package__}.kernels"
_SMALLEST_LIST = 64
# The copy costs a launch. Until the next, a request's last program takes all of its new tokens.
_STEPS_BETWEEN_SETTLING = 16
# These bound the scratch memory of an admission, and of a step in torch.
_ADMITTED_AT_ONCE = 64
_ELEMENTS_AT_ONCE = 1 << 22
_BITS = np.int32(1) << np.arange(32, dtype=np.int32)
# No history that matters is longer, and no row follows more draft tokens.
Bounds = tuple[int, int]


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

    def apply(
        self, logits: torch.Tensor, step: Step, requests: int, bounds: Bounds | None = None
    ) -> None:
        """Without `bounds`, the torch back end waits for the device to learn them."""
        if self._strengths_are_stale:
            self._strengths.copy_(self._upload([]).view(-1, 3))
            self._strengths_are_stale = False
        with_torch = partial(self._apply_torch, logits, step, bounds)
        if suits_kernels(logits, step, self._vocab):
            backend.run(OPERATION, partial(self._apply_triton, logits, step, requests), with_torch)
        elif logits.numel():
            with_torch()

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

    def _apply_torch(self, logits: torch.Tensor, step: Step, bounds: Bounds | None) -> None:
        """The tables decide a column's value, so a lane past its history's end needs no mask."""
        device, vocab = logits.device, min(logits.shape[1], self._vocab)
        slots, inputs, depths = step
        is_idle, slots = (slots < 0).unsqueeze(1), slots.clamp(min=0).long()
        if bounds is None:
            sizes = torch.stack((self._histories.lengths[slots].float(), depths.float()))
            longest, deepest = sizes.amax(1).int().tolist()
        else:
            longest, deepest = bounds
        histories = self._histories.tokens[:, : max(longest, 1)].to(device)
        if deepest:
            back = torch.arange(deepest, device=device)
            drafts = inputs[(torch.arange(len(slots), device=device)[:, None] - back).clamp(min=0)]
            drafts = drafts.int().masked_fill_(back >= depths[:, None], -1)
        at_once = max(_ELEMENTS_AT_ONCE // histories.shape[1], 1)
        for start in range(0, len(slots), at_once):
            part = slice(start, start + at_once)
            own, columns = slots[part], histories.index_select(0, slots[part])
            columns = torch.cat((columns, drafts[part]), 1) if deepest else columns
            counts = _look_up(self._counts, own, columns.clamp_(0, vocab - 1))
            for draft in drafts[part].split(1, 1) if deepest else ():
                counts += columns == draft
            counts.masked_fill_(is_idle[part], 0)
            repetition, frequency, presence = self._strengths.index_select(0, own).split(1, 1)
            seen = None
            if (self._columns[0] != 1).any():  # no other penalty reads the prompt
                words = _look_up(self._prompt_bits, own, columns // 32)
                words &= upload(_BITS, device)[columns % 32]
                seen = (words.masked_fill_(is_idle[part], 0) | counts) != 0
            edit = partial(
                penalise, counts=counts, seen=seen, frequency=frequency, presence=presence,
                repetition=None if seen is None else repetition,
            )  # fmt: skip
            edit_columns(logits, np.arange(start, start + len(own)), columns, edit)


def _look_up(table: torch.Tensor, slots: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    cells = torch.add(columns, slots.unsqueeze(1), alpha=table.shape[1])
    return table.view(-1).index_select(0, cells.view(-1)).view(columns.shape)
