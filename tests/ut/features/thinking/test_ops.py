import random

import pytest
import torch

from ascend_patches.features.thinking.ops import Budget, Markers, force


def due_by_reference(tokens, limit, start, end):
    """Read the whole history again."""
    places = range(len(tokens))
    last_start, last_end = (
        max((at for at in places if tokens[at : at + len(marker)] == marker), default=-1)
        for marker in (start, end)
    )
    if last_start <= last_end or len(tokens) - last_start - len(start) < limit:
        return None
    return end[max(n for n in range(len(end)) if tokens[len(tokens) - n :] == end[:n])]


@pytest.mark.parametrize(("start", "end"), [([1], [2]), ([1, 0], [2, 2, 3]), ([1, 2, 1], [1, 3])])
def test_a_budget_read_step_by_step_agrees_with_the_whole_history(start, end):
    rng, forced = random.Random(0), 0
    for _ in range(50):
        limit, prompt, output = rng.randrange(5), rng.choices(range(4), k=4) + start, []
        budget = Budget(limit, prompt, output, Markers(start, end))
        for _ in range(20):
            drafts = rng.choices(range(4), k=rng.randrange(3))
            expected = due_by_reference(prompt + output + drafts, limit, start, end)
            assert budget.due_after(drafts) == expected
            forced += expected is not None
            output += rng.choices(range(4), k=rng.randint(1, 3))
    assert forced > 50


def test_a_placeholder_counts_and_is_read_again_once_it_is_filled_in():
    output = [0, -1]
    budget = Budget(2, [5], output, Markers([5], [6]))
    assert budget.due_after([]) == 6
    output[-1] = 6
    assert budget.due_after([]) is None


def test_a_forced_token_outweighs_a_ban_and_other_rows_are_left_alone():
    logits = torch.tensor([[9.0, -torch.inf, 0], [9, 1, 0], [9, 1, 0]])[:, :2]
    force(logits, {0: 1, 1: None})
    assert logits.argmax(dim=1).tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("output", "drafts", "due"),
    [
        ([0, 0], [], 4),
        ([0, 0, 4], [], 6),
        ([0, 6, 0, 0], [], None),
        ([0], [6, 0], None),
        ([0, 7, 0], [], None),
        ([0, 0, 4, 6], [], None),  # the rest of the phrase would be part of the answer
        ([6, 5, 0, 0], [], 4),
    ],
)
def test_the_phrase_is_forced_only_until_one_of_the_parsers_own_ends(output, drafts, due):
    markers = Markers([5], [4, 6, 3], [[6], [7]])
    assert Budget(2, [5, 0, 0, 0, 6, 5], output, markers).due_after(drafts) == due
