import pytest

from ascend_patches.features.thinking.ops import Budget, Markers


# As characters, the middle two are the halves of a surrogate pair, and the last a byte order mark.
@pytest.mark.parametrize("thought", [[0], [-1], [0xD7FF, 0xDBFF], [0xFEFE], [262_143]])
@pytest.mark.parametrize("repeats", [3, 300])
def test_each_token_of_a_prompts_thought_counts_once(thought, repeats):
    prompt, markers = [5, *thought * repeats], Markers([5], [6], ())
    spent = len(prompt) - 1
    assert Budget(spent, prompt, [], markers).due_after([]) == 6
    assert Budget(spent + 1, prompt, [], markers).due_after([]) is None
