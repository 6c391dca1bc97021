from ascend_patches.device.self_check.probe import REPEATS, Model, Probe
from ascend_patches.features.grammar_mask.check import compare


def _compare(model: Model) -> None:
    compare(model.vocab, model.dtype, model.device, REPEATS)


# Not timed: the release's own code moves every logit to the host and back.
PROBES = {"v1_grammar_mask": Probe({"v1"}, _compare)}
