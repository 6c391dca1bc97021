"""Makes a test draw the same random numbers in every run."""

import random
import sys


def seed_global_generators():
    """Some environments have no NumPy or torch, and some tests must not import them."""
    random.seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)  # V2 takes an unseeded request's seed from it
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)
