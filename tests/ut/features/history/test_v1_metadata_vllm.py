"""The rejection sampler's metadata, in each form that it arrives in, and sliced vocabularies."""

import copy
import dataclasses
import random
from types import SimpleNamespace

import pytest
import torch

from ascend_patches.features.bad_words.reference import bad_words
from ascend_patches.features.bad_words.v1_ops import WordIndex
from ascend_patches.features.history.v1 import first_token
from ascend_patches.features.penalties.reference import penalties
from ascend_patches.features.penalties.v1_tallies import Tally
from ascend_patches.harness import scenarios
from ascend_patches.harness.checks import assert_close
from ascend_patches.harness.driver import CPU
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1DraftDriver, V1Driver
from tests.support.cases import INF
from tests.support.samplers import HAS_V1, record_of

pytestmark = [HAS_V1, pytest.mark.usefixtures("patched")]


@pytest.fixture(params=["910b", "310p"])
def patched(request, start, rules):
    start(request.param)
    rules(request.param)


def as_dataclass(**options):
    return lambda **fields: dataclasses.make_dataclass("Metadata", fields, **options)(**fields)


FORMS = {
    "frozen": as_dataclass(frozen=True),
    "slotted": as_dataclass(slots=True),
    "namespace": SimpleNamespace,
}


def through_the_processors(driver, logits, metadata):
    driver.metadata = metadata
    return driver.process(logits)


def with_plain_lists(driver, logits, metadata):
    histories = [request.output + request.drafts[:depth] for request, depth in driver.rows()]
    repeats = torch.tensor([0, 0, 2, 2, 2])
    apply = type(driver.rejection_sampler).apply_penalties
    return apply(logits, metadata, driver.spec_metadata, repeats, histories)


@pytest.mark.parametrize("call", [through_the_processors, with_plain_lists])
@pytest.mark.parametrize("form", FORMS)
def test_rows_get_their_requests_penalties_and_the_metadata_is_unchanged(form, call):
    requests = [
        Request([0], [1, 1], [2, 3], 2.0, 0.5, 0.25),
        Request([4, 5, 6], [7], [], 3.0, 1.0, 2.0),
        Request([6, 7], [5], [4, 4, 0], 0.5, -0.5, 1.0),
    ]
    driver = V1DraftDriver(requests, 8, CPU)
    fields = vars(driver.metadata)
    tensors = {name: value.clone() for name, value in fields.items() if torch.is_tensor(value)}
    metadata, logits = FORMS[form](**fields), torch.randn(5, 8)
    expected = penalties(logits, driver.rows())

    assert_close(call(driver, logits, metadata), expected)

    assert record_of("v1_rejection_penalties").calls == 1
    assert all(getattr(metadata, name) is value for name, value in fields.items())
    assert all(torch.equal(getattr(metadata, name), value) for name, value in tensors.items())
    assert metadata.output_token_ids == [request.output for request in requests]
    assert metadata.spec_token_ids[:3] == [request.drafts for request in requests]


def test_a_placeholder_is_penalised_once_the_runner_has_filled_it_in():
    driver = V1Driver([Request([0], [2], presence_penalty=1.0)], 5, CPU)
    (output,) = driver.metadata.output_token_ids
    output.append(-1)
    assert driver.process(torch.zeros(1, 5)).tolist() == [[0, 0, -1, 0, 0]]
    driver.batch.prev_req_id_to_index = {"0": 0}
    copied = SimpleNamespace(synchronize=lambda: None)
    driver.batch.set_async_sampled_token_ids(torch.tensor([[3]]), copied)
    driver.batch.update_async_output_token_ids()
    output.append(-1)
    assert driver.process(torch.zeros(1, 5)).tolist() == [[0, 0, -1, -1, 0]]


def test_a_request_that_sits_out_a_step_is_not_counted_again(mocker):
    requests = [Request([0], [2], presence_penalty=1.0, bad_words=[[4]]) for _ in range(2)]
    driver = V1Driver(requests, 5, CPU)
    driver.process(torch.zeros(2, 5))
    recount, reindex = mocker.spy(Tally, "__init__"), mocker.spy(WordIndex, "__init__")
    driver.batch.remove_request("1")
    driver.batch.condense()
    driver.advance([[1], [3]])
    driver.process(torch.zeros(1, 5))
    driver.batch.add_request(driver.states[1])
    driver.advance([[], []])
    assert driver.process(torch.zeros(2, 5)).tolist() == [
        [0, -1, -1, 0, -INF],
        [0, 0, -1, -1, -INF],
    ]
    assert recount.call_count == reindex.call_count == 0


def test_a_request_that_comes_back_with_a_longer_prompt_is_counted_again():
    driver = V1Driver([Request([0], repetition_penalty=2.0)], 3, CPU)
    driver.process(torch.ones(1, 3))
    driver.batch.remove_request("0")
    driver.states[0].prompt_token_ids.append(1)
    driver.batch.add_request(driver.states[0])
    driver.advance([[]])
    assert driver.process(torch.ones(1, 3)).tolist() == [[0.5, 0.5, 1]]


def test_a_shards_offset_goes_with_its_model():
    head, _, logits = slice_of_rank(1, torch.zeros(1, 1024))
    assert first_token(logits) == 256
    del head
    assert first_token(logits) == 0


def slice_of_rank(rank, logits):
    """What the model hands the sampler on one rank of four, when nothing is gathered."""
    from vllm.model_executor.layers.logits_processor import LogitsProcessor
    from vllm.model_executor.layers.vocab_parallel_embedding import (
        VocabParallelEmbedding,
        pad_vocab_size,
    )

    vocab = logits.shape[1]
    padded = pad_vocab_size(vocab)
    shard = VocabParallelEmbedding._get_indices(padded, padded, vocab, vocab, rank, 4)
    columns = slice(shard.org_vocab_start_index, shard.org_vocab_end_index)
    processor = LogitsProcessor(vocab, logits_as_input=True)
    head = SimpleNamespace(shard_indices=shard)
    return head, columns, processor(head, logits[:, columns].clone())


@pytest.mark.parametrize("make", [V1Driver, V1DraftDriver])
def test_each_ranks_slice_equals_that_slice_of_the_whole(make):
    edges = [0, 12_575, 12_576, 25_152, 37_727, 37_728, 50_256]
    request = scenarios.penalised(random.Random(0), 50_257, 4, 4, 0)
    request.output += edges
    request.drafts = [37_729, 5]
    request.bad_words = [[12_577], [50_256, 37_730], [37_729, 50_255], [5, 37_726]]
    for rank, first in enumerate([0, 12_576, 25_152, 37_728]):
        driver = make([copy.deepcopy(request)], 50_257, CPU)
        rows = driver.rows()
        whole = torch.randn(len(rows), 50_257)
        expected = penalties(bad_words(whole, rows), rows)
        _head, columns, logits = slice_of_rank(rank, whole)
        assert columns.start == first
        assert_close(driver.process(logits), expected[:, columns])
