"""The whole sampling step, from logits to tokens and logprobs. docs/sampling-step.md explains it.

A runner's file (`v1`, `v2`, `v2_310p`) turns its batch into `Rows`, of the kernels or of torch.
`rows.sample` does the rest.
"""
