"""Servers of the tiny mixture of experts. Each has several kinds of parallelism, to save starts."""

import itertools
import json
from dataclasses import dataclass

import httpx
from ascend_patches_testbed import tiny_model
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.whole.client import ask_all
from tests.e2e.whole.expected import SECOND_END, difference
from tests.e2e.whole.report import assert_no_faults
from tests.e2e.whole.servers import DRAFT_TOKENS, Served, Setup

_SETTINGS = {
    "lm_head": {"finegrained_tp_config": {"lmhead_tensor_parallel_size": 2}},
    "reduce": {"enable_reduce_sample": True},
}


@dataclass(frozen=True)
class Deployment(Setup):
    mtp: bool = False
    ranks: int = 1  # of tensor parallelism
    stages: int = 1
    replicas: int = 1
    settings: str = ""  # vllm-ascend's own, by their keys in `_SETTINGS`

    @property
    def name(self):
        sizes = {"tp": self.ranks, "pp": self.stages, "dp": self.replicas}
        words = ["mtp"] * self.mtp + [f"{kind}{size}" for kind, size in sizes.items() if size > 1]
        return "-".join([super().name, *words, *self.settings.split()])

    @property
    def most_requests(self):
        return 12 if self.chip == "310p" else 5

    @property
    def workers(self):
        """Each as its engine and its rank there."""
        return set(itertools.product(range(self.replicas), range(self.stages * self.ranks)))

    @property
    def samplers(self):
        """The workers of the last stage."""
        return {each for each in self.workers if each[1] >= (self.stages - 1) * self.ranks}


class Deployed(Served):
    def __init__(self, deployment, folder, *arguments):
        tiny_model.write_moe(folder / "tiny", layers=deployment.stages)
        ends = {"eos_token_id": [tiny_model.EOS, SECOND_END]}
        (folder / "tiny" / "generation_config.json").write_text(json.dumps(ends))
        named = deployment.settings.split()
        options = {
            "tensor-parallel-size": deployment.ranks,
            "pipeline-parallel-size": deployment.stages,
            "data-parallel-size": deployment.replicas,
            "api-server-count": 1,
            "additional-config": {k: v for name in named for k, v in _SETTINGS[name].items()},
        }
        if deployment.mtp:
            drafts = {"method": "mtp", "num_speculative_tokens": DRAFT_TOKENS}
            options["speculative-config"] = drafts
        ours = (f"--{name}={json.dumps(value)}" for name, value in options.items())
        super().__init__(deployment, folder, "tiny", *ours, *arguments)
        self.host = self._server
        if deployment.ranks > 1:  # so that a few steps show whether they agree
            self.host.env["ASCEND_PATCHES_AUDIT"] = "0.5"

    def replica(self, index):
        """A client whose requests all go to this one."""
        headers = {"X-data-parallel-rank": str(index)}
        url, timeout = self.http.base_url, self.http.timeout
        return httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=timeout)

    def of_workers(self, name, **labels):
        """The values of `ascend_patches_<name>` that have these labels, by engine and rank."""
        return {
            (int(each.labels["engine"]), int(each.labels["rank"])): each.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for each in family.samples
            if each.name == f"ascend_patches_{name}" and labels.items() <= each.labels.items()
        }


def assert_right(http, requests):
    pairs = zip(requests, ask_all(http, requests), strict=True)
    assert_no_faults(requests, [difference(*pair, reasoning=False) for pair in pairs])
