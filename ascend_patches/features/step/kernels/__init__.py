"""Any mix of rows in a few launches. Each row branches on its own options.

`describe` copies a runner's options into one table. `scan` reads the logits once, and notes each
block's maximum and mass. The other kernels then visit only the blocks that can matter.

Ids and counts are fp32, which Ascend can order. No kernel has a running sum over lanes.
"""
