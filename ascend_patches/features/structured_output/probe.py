from ascend_patches.features.structured_output.check_mask import compare
from ascend_patches.harness.probe import REPEATS, Model, Probe


def _compare(model: Model) -> None:
    compare(model.vocab, model.dtype, model.device, REPEATS)


# Not timed: the release's own code moves every logit to the host and back.
PROBES = {"v1_grammar_mask": Probe({"v1"}, _compare)}
