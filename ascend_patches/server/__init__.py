"""The services: hooks in vLLM's processes that check, report and switch the patches."""
