"""Starts a server for `verify --url`, with the patches or without."""

import json

from ascend_patches_testbed import tiny_model

from ascend_patches.remote.check import check
from tests.e2e.operating.conftest import Server
from tests.e2e.whole.servers import REAL_MODEL

BREAKABLE = f"{__package__}.breakable_server"
REAL = "--dtype=float32 --max-model-len=128 --max-num-seqs=32 --num-gpu-blocks-override=40"
_NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2}
_EAGLE = {"method": "eagle", "model": "eagle"}
_ASYNC = "--async-scheduling --reasoning-parser=deepseek_r1"
_PROCESSED = "processed_logprobs"
# As in the conformance suite: arguments, logprobs mode and drafter.
ENGINES = {
    "sync": ("--no-async-scheduling", "raw_logprobs", None),
    "async": (_ASYNC, _PROCESSED, None),
    "ngram": ("--no-async-scheduling", "raw_logprobs", _NGRAM),
    "eagle": (_ASYNC, _PROCESSED, _EAGLE),
    "raw-logits": ("--no-async-scheduling", "raw_logits", None),
    "processed-logits": ("--no-async-scheduling", "processed_logits", None),
}


class Checked(Server):
    def __init__(self, folder, engine, *more, chip="310p", real=False, **settings):
        # The self-check and the n-gram drafter's compiler would take longer than the probes.
        settings = {"NUMBA_DISABLE_JIT": "1", "ASCEND_PATCH_SELF_CHECK": "0", **settings}
        super().__init__(folder, chip, ranks=1, **settings)
        arguments, self.mode, drafter = ENGINES[engine]
        self.url = f"http://{self.address}"
        self.arguments += [*arguments.split(), f"--logprobs-mode={self.mode}", *more]
        if real:
            self.arguments[self.arguments.index("tiny")] = REAL_MODEL
            # The tiny model's tokenizer alone has the markers of thinking.
            self.arguments = [each for each in self.arguments if "reasoning-parser" not in each]
            self.arguments += REAL.split()
        if drafter:
            tiny_model.write_drafter(folder / "eagle")
            drafts = json.dumps(drafter | {"num_speculative_tokens": 3})
            self.arguments.append(f"--speculative-config={drafts}")

    def results(self, *names, seed=0):
        findings = check(self.url, logprobs_mode=self.mode, names=names, seed=seed)
        return {result.option: result for result in findings.results}


def having(results, *verdicts):
    return {name: result for name, result in results.items() if result.verdict in verdicts}
