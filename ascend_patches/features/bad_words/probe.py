from functools import partial

from ascend_patches.features.bad_words.check import Driver310, V2BadWordsDriver
from ascend_patches.features.bad_words.reference import bad_words
from ascend_patches.harness import scenarios, trials
from ascend_patches.harness.driver import Driver
from ascend_patches.harness.probe import Probe
from ascend_patches.harness.v1 import V1Driver


def _probe(runner: str, driver: type[Driver], release_may_serve: bool) -> Probe:
    return Probe(
        {runner},
        partial(trials.compare, driver, scenarios.censored, bad_words),
        partial(trials.workload, driver, scenarios.censored),
        release_may_serve,
    )


PROBES = {
    # The V1 originals and the 310P's have faults that these batches would not show.
    "v1_bad_words": _probe("v1", V1Driver, False),
    "v2_bad_words": _probe("v2", V2BadWordsDriver, True),
    "v2_bad_words_310p": _probe("v2", Driver310, False),
}
