"""Our filter, beside each one that it replaces."""

from benchmarks import fixes

SUITES, TARGETS = fixes.suites_and_targets("v1_top_k_top_p", "v2_top_k_top_p")
