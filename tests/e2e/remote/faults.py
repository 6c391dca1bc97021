"""The faults of the table's "without" side, and the probes that must show each."""

from fnmatch import fnmatch
from typing import NamedTuple

from tests.e2e import results
from tests.e2e.engines import HOSTS

# The patterns are for "release chip runner engine: row". The first that fits counts.
_NO_FIELD = "only the scale-out routes take it, and a server has those off by default"
UNSEEN = {
    "*: flat_logprobs": _NO_FIELD,
    "*: prompt_logprob_token_ids": _NO_FIELD,
    "*: trace_decode_token_ids": _NO_FIELD,
    "0.23 *: logprob_token_ids": "this release's completion and chat routes do not take it",
    "*: extra_args": "a client cannot know what the server's own logits processor should do",
    "0.26 910b v2 processed-logits: *": "the error is 0.003, far below a real chip's noise",
    "0.35 310p *: logprobs: raw_logprobs": "only the ranks are wrong, and the API leaves them out",
}
# Any one of these probes will do. Other rows have a probe of their own name.
_SHOWN_BY = {
    "0.26 910b v2 *: logprob*": "top_k",  # the suite sets it beside them
    "0.2[36] 310p v1 ngram: logprobs*": "presence_penalty",  # likewise
    "*: logprobs: raw_logprobs": "logprobs",
    "*: logprobs: *": "logprobs_mode",
    "0.35 310p *: odd requests": "prompt_logprobs",  # the API itself refuses the seed that kills
    "*: odd requests": "odd_requests",
    "*: enable_reduce_sample": "greedy",
    "* eagle: draws": "temperature",
    "0.26 910b v2 *: draws": "top_k",
    "*: draws": "top_k_with_top_p",
}
# These rows mix all options, so they fail by the fault of one.
_MIXED = ("mixes", "isolation", "two ranks", "enable_async_exponential")
_CAUSE_IN_A_MIX = {
    "0.13 *": "structured_outputs",
    "0.26 910b v2 *": "top_k",
    "0.35 *": "prompt_logprobs",
    "0.23 310p *: enable_async_exponential": "seed",
    "0.26 * sync: *": "logprob_token_ids",
    "*": "allowed_token_ids",
}


class Setup(NamedTuple):
    release: str
    chip: str
    runner: str
    engine: str


class Fault(NamedTuple):
    setup: Setup
    row: str

    def __str__(self):
        return f"{' '.join(self.setup)}: {self.row}"

    def look_up(self, table):
        return next((table[pattern] for pattern in table if fnmatch(str(self), pattern)), None)

    @property
    def probes(self):
        table = _CAUSE_IN_A_MIX if self.row in _MIXED else _SHOWN_BY
        return (self.look_up(table) or self.row).split()


IN_THE_TABLE = [
    Fault(Setup(release, *host, engine), row)
    for release in HOSTS
    for host in HOSTS[release]
    for row, cell in results.load(results.STORED, results.Run(release, *host, False)).items()
    for engine in cell.get("wrong", []) + cell.get("crash", [])
]
VISIBLE = [fault for fault in IN_THE_TABLE if not fault.look_up(UNSEEN)]

# Between them, these have every faulty row.
WITH_THE_REAL_MODEL = [
    Setup(*words.split())
    for words in (
        "0.13 910b v1 sync",
        "0.13 910b v1 eagle",
        "0.18 310p v1 async",
        "0.18 310p v1 ngram",
        "0.18 310p v1 raw-logits",
        "0.18 310p v1 processed-logits",
        "0.18 310p v1 two-ranks",
        "0.23 310p v1 async-exponential",
        "0.23 310p v1 reduce",
        "0.35 310p v2 sync",
    )
]
ONLY_WITH_THE_TINY_MODEL = {
    "*: thinking_token_budget": "the real model has no markers of thinking",
    "0.26 910b v2 eagle: *": "it has no EAGLE head, and this runner no n-gram drafter",
    "* eagle: draws": "its random answers seldom repeat, so they get few n-gram draft tokens",
}


def to_find(setup, real):
    faults = [fault for fault in VISIBLE if fault.setup == setup]
    return [fault for fault in faults if not (real and fault.look_up(ONLY_WITH_THE_TINY_MODEL))]
