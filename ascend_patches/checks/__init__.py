"""What `ascend-patches verify` and `bench` run: each patch, through the installed vLLM."""
