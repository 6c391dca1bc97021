"""As a worker starts, each patch proves on the real device that it is right, and no slower."""
