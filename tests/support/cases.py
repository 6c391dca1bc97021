"""Inputs with their right answers. A subclass supplies `make`, which builds a `Driver`."""

import pytest
import torch

from ascend_patches.features.bad_words.reference import bad_words
from ascend_patches.features.penalties.reference import penalties
from ascend_patches.harness import scenarios
from ascend_patches.harness.request import Request

INF = float("inf")
STRENGTHS = {"repetition_penalty": 2.0, "frequency_penalty": 0.5, "presence_penalty": 0.25}


def process(driver, row, dtype=torch.float32):
    """Give every row the same logits, and return the results by `(request index, depth)`."""
    rows = driver.rows()
    logits = torch.tensor([row] * len(rows), dtype=dtype, device=driver.device)
    result = driver.process(logits.view(len(rows), len(row))).cpu()
    indices = {id(request): index for index, request in enumerate(driver.requests)}
    return {(indices[id(r)], depth): out for (r, depth), out in zip(rows, result, strict=True)}


def banned(driver):
    results = process(driver, [0.0] * driver.vocab)
    return {key: (row == -INF).nonzero().flatten().tolist() for key, row in results.items()}


def assert_rows(results, expected):
    """A sampler has only some of a request's rows: hold it to those."""
    assert results
    as_lists = {key: row if isinstance(row, list) else row.tolist() for key, row in results.items()}
    assert as_lists == {key: expected[key] for key in results}


class PenaltyCases:
    def test_the_worked_example_with_drafts(self, make):
        driver = make([Request([0, 1], [2, 2], [3, 3], **STRENGTHS)], 4)
        expected = {(0, n): [1, -4, -0.25, last] for n, last in enumerate([2, 0.25, -0.25])}
        assert_rows(process(driver, [2, -2, 2, 2]), expected)

    def test_each_row_gets_its_own_requests_penalties(self, make):
        requests = [
            Request([0], [1], [3] * count, presence_penalty=strength)
            for count, strength in ((2, 0.5), (0, 1.0), (3, 2.0))
        ]
        expected = {
            (index, depth): [
                0,
                -request.presence_penalty,
                0,
                -request.presence_penalty * (depth > 0),
            ]
            for index, request in enumerate(requests)
            for depth in range(4)
        }
        assert_rows(process(make(requests, 4), [0, 0, 0, 0]), expected)

    @pytest.mark.parametrize("stray", [-1, 4, 5, 1_000_000])
    def test_an_id_outside_the_vocabulary_is_ignored(self, make, stray):
        neighbours = [Request([1], [], [1], presence_penalty=1.0) for _ in range(2)]
        lost = Request([stray, 1], [stray, 2], [stray, stray], **STRENGTHS)
        expected = {(1, depth): [2, 1, 0.25, 2] for depth in range(3)}
        for index in (0, 2):
            expected |= {(index, 0): [2, 2, 2, 2], (index, 1): [2, 1, 2, 2]}
        driver = make([neighbours[0], lost, neighbours[1]], 4)
        assert_rows(process(driver, [2, 2, 2, 2]), expected)

    def test_a_row_with_neutral_penalties_is_unchanged_bit_for_bit(self, make):
        driver = make(
            [Request([0, 1], [2, 3], [1]), Request([0], [], [1], presence_penalty=1.0)], 4
        )
        row = [-0.0, 1e-42, float("nan"), 0.1]
        bits = torch.tensor(row).view(torch.int32)
        for (index, _), result in process(driver, row).items():
            assert index == 1 or torch.equal(result.view(torch.int32), bits)

    def test_minus_infinity_and_nan_stay_so(self, make):
        driver = make([Request([0, 1], [0, 1], [0], **STRENGTHS)], 3)
        for result in process(driver, [-INF, float("nan"), 1]).values():
            assert (result[0], result[1].isnan(), result[2]) == (-INF, True, 1)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    def test_half_precision_is_written_in_place_and_padding_is_kept(self, make, dtype):
        driver = make([Request([0, 9, 3], [36, 36, 5], [5, 8], 1.3, 0.7, -0.4)], 37)
        scenarios.compare(driver, penalties, dtype, padding=11)

    def test_nothing_of_a_finished_request_remains(self, make):
        driver = make([Request([0, 1], [2, 2], [3], **STRENGTHS)], 4)
        process(driver, [2, 2, 2, 2])
        driver.replace(0, Request([3], [], [3], repetition_penalty=4.0))
        assert_rows(process(driver, [2] * 4), {(0, n): [2, 2, 2, 0.5] for n in (0, 1)})

    def test_a_newcomer_without_penalties_gets_none(self, make):
        driver = make([Request([0], [2], [3], **STRENGTHS) for _ in range(2)], 4)
        process(driver, [2, 2, 2, 2])
        driver.replace(0, Request([0], [2], [3]))
        rows = {key: row for key, row in process(driver, [2] * 4).items() if key[0] == 0}
        assert_rows(rows, {(0, n): [2, 2, 2, 2] for n in (0, 1)})


class BadWordsCases:
    def test_the_worked_example_with_drafts(self, make):
        words = [[12, 13, 40], [11, 12, 30], [10, 11, 60], [11, 11, 50], [5, 10, 11, 70], [9]]
        driver = make([Request([5], [10, 11], [12, 13], bad_words=words)], 128)
        assert_rows(banned(driver), {(0, 0): [9, 60], (0, 1): [9, 30], (0, 2): [9, 40]})

    def test_words_go_to_their_own_requests_rows(self, make):
        requests = [Request([1], [2], [3, 3]), Request([1], [2]), Request([1], [2], [3, 4])]
        requests[2].bad_words = [[2, 5], [3, 6], [4, 7]]
        expected = {(index, depth): [] for index in (0, 1) for depth in range(3)}
        assert_rows(banned(make(requests, 8)), expected | {(2, n): [5 + n] for n in range(3)})

    def test_a_newcomer_without_words_has_none_banned(self, make):
        driver = make([Request([1], [2], [3], bad_words=[[7]]) for _ in range(2)], 8)
        banned(driver)
        driver.replace(0, Request([1], [2], [3]))
        assert_rows(banned(driver), {(n, d): [7] * n for n in (0, 1) for d in (0, 1)})

    @pytest.mark.parametrize("stray", [-1, 8, 9, 1_000_000])
    def test_a_last_token_outside_the_vocabulary_writes_nothing(self, make, stray):
        words = [[stray], [2, stray], [3, stray]]
        driver = make([Request([1], [2], [3], bad_words=words) for _ in range(3)], 8)
        assert not any(banned(driver).values())

    def test_one_word_may_be_very_long(self, make):
        said = [n % 7 for n in range(40)]
        words = [[*said, 7], [6, *said[1:], 5], [*said[1:], 0, 4], [3]]
        driver = make([Request([1], said, [0], bad_words=words)], 8)
        assert_rows(banned(driver), {(0, 0): [3, 7], (0, 1): [3, 4]})

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    def test_half_precision_is_written_in_place_and_padding_is_kept(self, make, dtype):
        driver = make([Request([1], [4], [5], bad_words=[[36], [4, 0], [4, 5, 2]])], 37)
        scenarios.compare(driver, bad_words, dtype, padding=11)
