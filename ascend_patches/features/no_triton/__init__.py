"""A step with draft tokens on a chip that cannot run Triton."""
