"""The right answer, written for a reader: one request and one draft token at a time."""

_WORD = (1 << 64) - 1


def uniform(seed: int, position: int) -> float:
    """SplitMix64's output for this position, in (0, 1)."""
    bits = (seed + (position + 1) * 0x9E3779B97F4A7C15) & _WORD
    bits = ((bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9) & _WORD
    bits = ((bits ^ (bits >> 27)) * 0x94D049BB133111EB) & _WORD
    return ((bits >> 41) + 0.5) / (1 << 23)


def accepted(chances: list[float], seed: int, first_position: int) -> int:
    """How many draft tokens pass, given each one's target probability over its draft's."""
    for count, chance in enumerate(chances):
        if chance <= uniform(seed, first_position + count):
            return count
    return len(chances)
