"""The random numbers of a draw: a seed gives the same tokens under any load."""
