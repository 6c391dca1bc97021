"""A user's own logits processor, for the V2 runner: it bans `extra_args["banned"]`."""

from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor


class BanTokens(LogitsProcessor):
    def __init__(self, vllm_config, req_states):
        self.banned = {}

    def add_request(self, req_idx, sampling_params):
        self.banned[req_idx] = (sampling_params.extra_args or {}).get("banned", [])
        return bool(self.banned[req_idx])

    def apply(self, logits, ctx):
        for row, slot in enumerate(ctx.expanded_idx_mapping.tolist()):
            logits[row, self.banned.get(slot, [])] = float("-inf")
        return logits
