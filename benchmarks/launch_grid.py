"""What the grid limit's patch adds to a launch."""

from benchmarks import fixes

SUITES, TARGETS = fixes.suites_and_targets("launch_grid")
