"""Audits one live request of a patch that reads histories, on either runner.

`options` are the request's fields besides its history. A tensor among them is copied to the host,
and `make` gets it as a list or a number.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ascend_patches.features.history.rows import HostRows
from ascend_patches.features.history.v1 import first_token
from ascend_patches.harness import audits
from ascend_patches.harness.audits import Call, Comparison
from ascend_patches.harness.request import Request, Row
from ascend_patches.harness.scenarios import Reference


def of_v1_request(
    call: Call, logits: Tensor, rows: HostRows, index: int, reference: Reference, **options: Any
) -> Comparison | None:
    own = (rows.requests == index).nonzero()[0][: audits.ROWS]
    if not len(own):
        return None
    options["output"] = list(rows.outputs[index])
    options["drafts"] = list(rows.drafts[index] if rows.drafts else ())
    depths, first = rows.depths[own].tolist(), first_token(logits)

    def on_shard(shard: Tensor, its_rows: list[Row]) -> Tensor:
        return reference(torch.nn.functional.pad(shard, (first, 0)), its_rows)[:, first:]

    def describe(*copies: Tensor) -> list[Row]:
        request = Request(**_arrived(options, copies))
        return [(request, depth) for depth in depths]

    its = slice(own[0], own[-1] + 1)
    return audits.of_rows(call, logits, its, on_shard, describe, *_on_device(options).values())


def of_v2_request(
    call: Call,
    number: int,
    requests: Any,
    arguments: tuple[Any, ...],
    is_wanted: Any,
    reference: Reference,
    options_of: Callable[[int], dict[str, Any]],
    make: Callable[..., Request] = Request,
) -> Comparison | None:
    """`arguments` are those of a state's `apply`. `is_wanted` and `options_of` go by slot."""
    logits, *step = arguments
    if len(step) == 1:  # later releases pass a context
        step = [step[0].expanded_idx_mapping, step[0].idx_mapping_np, step[0].input_ids]
    row_slots, slots, inputs = step[:3]
    wanted = slots[is_wanted[slots] > 0]
    if not len(wanted):
        return None
    slot = int(wanted[number % len(wanted)])
    options, prompt_length = options_of(slot), int(requests.prompt_len.np[slot])
    # Only the device knows where the request's rows are.
    places = (row_slots == slot).float().argmax() + torch.arange(audits.ROWS, device=logits.device)
    rows = places.clamp(max=len(logits) - 1)
    is_its = (row_slots[rows] == slot) & (rows == places)

    def describe(
        its: Tensor, inputs: Tensor, history: Tensor, length: Tensor, *copies: Tensor
    ) -> list[Row]:
        said, count = history[: int(length)].tolist(), int(its.sum())
        tokens = (said[:prompt_length], said[prompt_length:], inputs[1:count].tolist())
        request = make(*tokens, **_arrived(options, copies))
        return [(request, depth) for depth in range(count)]

    history = (requests.all_token_ids.gpu[slot], requests.total_len.gpu[slot])
    tables = (is_its, inputs[rows], *history, *_on_device(options).values())
    return audits.of_rows(call, logits, rows, reference, describe, *tables)


def _on_device(options: dict[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in options.items() if isinstance(value, Tensor)}


def _arrived(options: dict[str, Any], copies: tuple[Tensor, ...]) -> dict[str, Any]:
    return options | dict(zip(_on_device(options), map(Tensor.tolist, copies), strict=True))
