"""Each data-parallel replica draws its own random numbers."""
