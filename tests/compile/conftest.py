import os

# These tests need Triton's compiler, not its interpreter.
os.environ.pop("TRITON_INTERPRET", None)
