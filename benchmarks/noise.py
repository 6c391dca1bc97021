"""The fix to V1's random draws."""

from benchmarks import fixes

SUITES, TARGETS = fixes.suites_and_targets("v1_noise_stream", release="0.23")
