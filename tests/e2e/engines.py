"""The hosts and the engine settings that the suite runs on."""

from dataclasses import dataclass
from importlib import metadata

import ascend_patches_testbed as testbed
from packaging.specifiers import SpecifierSet
from packaging.version import Version

MAX_MODEL_LEN = 256
BLOCK_SIZE = 128  # vllm-ascend's

# The runners that start, by release and chip. docs/testbed.md says why the others do not.
HOSTS = {
    "0.13": [("910b", "v1"), ("310p", "v1")],
    "0.18": [("910b", "v1"), ("310p", "v1")],
    "0.23": [("910b", "v1"), ("310p", "v1")],
    "0.26": [("910b", "v1"), ("310p", "v1"), ("910b", "v2")],
    "0.35": [("910b", "v2"), ("310p", "v2")],
}


def release():
    return "{}.{}".format(*Version(metadata.version("vllm")).release)


def release_is(specifier):
    return release() in SpecifierSet(specifier)


@dataclass(frozen=True)
class Engine:
    name: str
    async_scheduling: bool = False
    logprobs_mode: str = "raw_logprobs"
    drafts: str | None = None
    reasoning: bool = False
    ranks: int = 1
    ascend_setting: str | None = None  # a switch in vllm-ascend's `additional_config`
    extras: bool = False  # a custom logits processor, and trace replay
    watermark: bool = False
    only: tuple | None = None  # the scenarios that these settings bear on; None is all
    odd: bool = False  # it gets the odd requests too
    switching: str = ""  # the patches that are switched off and on in it, as a glob
    row: str | None = None  # the table's row for all that it runs, if it has its own
    releases: str = ""
    runners: tuple = ("v1", "v2")
    chips: tuple = ("910b", "910c", "310p")

    @property
    def draft_tokens(self):
        return 3 if self.drafts else 0

    def arguments(self, models, runner):
        arguments = {
            "model": str(models / "model"),
            "max_model_len": MAX_MODEL_LEN,
            "max_num_seqs": 8,
            # One block is vLLM's own, so two of eight requests can grow into a second one.
            "num_gpu_blocks_override": 11,
            "max_logprobs": -1,
            "disable_log_stats": False,
            "async_scheduling": self.async_scheduling,
            "logprobs_mode": self.logprobs_mode,
            "tensor_parallel_size": self.ranks,
        }
        if self.drafts:
            source = {
                "ngram": {"prompt_lookup_min": 1, "prompt_lookup_max": 2},
                "eagle": {"model": str(models / "eagle")},
            }
            arguments["speculative_config"] = {
                "method": self.drafts,
                "num_speculative_tokens": self.draft_tokens,
                **source[self.drafts],
            }
        if self.reasoning:
            arguments["reasoning_parser"] = "deepseek_r1"
        if self.ascend_setting:
            arguments["additional_config"] = {self.ascend_setting: True}
        if self.extras:
            arguments["logits_processors"] = [f"tests.e2e.processor_{runner}:BanTokens"]
        if self.extras and release_is(">=0.35"):
            arguments["enable_trace_replay"] = True
        if self.watermark:
            arguments["watermark_config"] = {"key": 42, "context_width": 1}
        return testbed.engine_arguments(**arguments)


_LOGPROBS = ("logprobs", "prompt_logprobs", "logprob_token_ids", "prompt_logprob_token_ids")
_REASONING = ("thinking_token_budget", "structured_outputs")
_ASYNC = {"async_scheduling": True, "logprobs_mode": "processed_logprobs", "reasoning": True}
_TWO_RANKS = {"ranks": 2, "async_scheduling": True, "only": ("mixes",), "row": "two ranks"}
_REDUCE = {
    "ranks": 2,
    "row": "enable_reduce_sample",
    "ascend_setting": "enable_reduce_sample",
    "releases": ">=0.23",
    "runners": ("v1",),
}
ENGINES = [
    Engine("sync", odd=True, runners=("v1",)),
    Engine("sync", odd=True, runners=("v2",), switching="*"),
    Engine("async", **_ASYNC, runners=("v1",), switching="*"),
    # V2 keeps its history on the device, so its sampler sees no difference in scheduling.
    Engine("async", **_ASYNC, runners=("v2",), only=(*_LOGPROBS, *_REASONING, "mixes")),
    Engine("ngram", drafts="ngram", only=("logprobs", "mixes", "isolation")),
    Engine("eagle", **_ASYNC, drafts="eagle", odd=True, switching="*"),
    Engine("raw-logits", logprobs_mode="raw_logits", only=_LOGPROBS),
    Engine("raw-logits-eagle", logprobs_mode="raw_logits", drafts="eagle", only=("logprobs",)),
    Engine("processed-logits", logprobs_mode="processed_logits", only=_LOGPROBS),
    Engine(
        "processed-logits-ngram",
        logprobs_mode="processed_logits",
        drafts="ngram",
        only=("logprobs",),
    ),
    Engine(
        "extras",
        extras=True,
        async_scheduling=True,
        only=("extra_args", "trace_decode_token_ids"),
    ),
    Engine(
        "async-exponential",
        ascend_setting="enable_async_exponential",
        row="enable_async_exponential",
        only=("seed", "isolation", "draws"),
        releases="<=0.23",
    ),
    Engine("watermark", watermark=True, only=("watermarking",), releases=">=0.35"),
    Engine("two-ranks", **_TWO_RANKS, chips=("910b", "910c")),
    Engine("two-ranks", **_TWO_RANKS, chips=("310p",), releases=">=0.18"),
    Engine(
        "reduce",
        only=("temperature", "top_k", "top_p", "logprobs", "mixes", "draws"),
        switching="v1_reduce_sample",
        **_REDUCE,
    ),
    Engine("reduce-eagle", drafts="eagle", async_scheduling=True, only=("mixes",), **_REDUCE),
]


def engines_for(chip, runner):
    return [
        each
        for each in ENGINES
        if chip in each.chips and runner in each.runners and release_is(each.releases)
    ]
