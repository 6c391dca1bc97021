"""The fixes to the acceptance of draft tokens (speculative decoding)."""

from benchmarks import fixes

SUITES, TARGETS = fixes.suites_and_targets("v1_seeded_recovery", "v2_draft_acceptance")
