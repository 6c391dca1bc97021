"""`logprob_token_ids` on V1, where one request's ids replace every other request's best tokens.

The ids travel with the count of logprobs. That is all that `gather_logprobs` is told, and both the
plain sampler and the rejection sampler end there.
"""

from typing import Any

from torch import Tensor

from ascend_patches.features.logprobs import ops


class _Count(int):
    table: Tensor


class _Carried(dict[int, list[int]]):
    """Chosen ids that the count carries too."""


def make_sampling_metadata(original: Any, self: Any) -> Any:
    metadata = original(self)
    chosen = {row: ids for row, ids in (metadata.logprob_token_ids or {}).items() if ids}
    metadata.logprob_token_ids = _Carried(chosen) or None
    if chosen:
        count = _Count(max(metadata.max_num_logprobs or 0, *map(len, chosen.values())))
        count.table = ops.chosen_table(chosen, self.num_reqs, count, self.device)
        metadata.max_num_logprobs = count
    return metadata


def gather_specific(original: Any, self: Any, scores: Tensor, chosen: Any, sampled: Tensor) -> Any:
    return None if isinstance(chosen, _Carried) else original(self, scores, chosen, sampled)


def gather_logprobs(original: Any, logprobs: Tensor, num_logprobs: int, token_ids: Tensor) -> Any:
    best = original(logprobs, int(num_logprobs), token_ids)
    if not isinstance(num_logprobs, _Count):
        return best
    ids, scores = ops.with_chosen(logprobs, best.logprob_token_ids, num_logprobs.table)
    return best._replace(logprob_token_ids=ids, logprobs=scores)
