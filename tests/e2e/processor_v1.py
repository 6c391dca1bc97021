"""A user's own logits processor, for the V1 runner: it bans `extra_args["banned"]`."""

from vllm.v1.sample.logits_processor import AdapterLogitsProcessor


class BanTokens(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        banned = (params.extra_args or {}).get("banned")

        def ban(output, logits):
            logits[banned] = float("-inf")
            return logits

        return ban if banned else None
