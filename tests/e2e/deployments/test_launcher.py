"""Under `external_launcher` no engine orders the ranks, and they must agree all the same."""

import pytest
from ascend_patches_testbed.tiny_model import text

from tests.e2e.deployments.launcher import RankError, Trainer, assert_whole_answers, mixes
from tests.e2e.operating.conftest import RUNNER, eventually

HOT = (text(8), {"temperature": 2, "max_tokens": 16, "ignore_eos": True})
PENALISED = (text(8), {"temperature": 0, "max_tokens": 8, "frequency_penalty": 0.3})
AUDIT = {"ASCEND_PATCHES_AUDIT": "1"}


def on_both(trainer, patch, key):
    ranks = eventually(lambda: len(found := trainer.operator.ranks(patch)) == 2 and found)
    return [rank[key] for rank in ranks]


def until_it_stops(trainer, request):
    for _ in range(20):
        trainer.each("generate", [request])


@pytest.mark.vllm("==0.23.*")
def test_two_stages_share_their_verdicts_and_stop_if_they_draw_apart(tmp_path):
    (tmp_path / "words.1").touch()
    with Trainer(tmp_path, "v1", AUDIT, pipeline_parallel_size=2).running() as trainer:
        (tmp_path / "words.1").unlink()
        assert on_both(trainer, "v1_bad_words", "state") == ["failed"] * 2
        # A stage that served this request alone would wait for the other for ever.
        with pytest.raises(RankError, match="bad_words cannot be served"):
            trainer.generate((text(8), {"bad_words": [text(9)]}))
        assert trainer.log().count("bad_words cannot be served") == 2
        assert_whole_answers(trainer, [x for x in mixes(16) if "bad_words" not in x.options])
        trainer.generate(HOT)

        trainer.each("reseed", 1, 1, only_rank=1)
        with pytest.raises(RankError):
            until_it_stops(trainer, HOT)
        assert "stops this rank: rank_audit: another rank drew different" in trainer.log()


@pytest.mark.matrix
@pytest.mark.vllm("==0.23.*")
def test_two_stages_hang_without_their_patch(tmp_path):
    settings = {"ASCEND_PATCH_V1_LAUNCHER_STAGES": "0", "ASCEND_PATCH_SELF_CHECK": "0"}
    with Trainer(tmp_path, "v1", settings, pipeline_parallel_size=2).running() as trainer:
        trainer.each("limit_waits_between_stages", seconds=20)
        trainer.begin("generate", [HOT])
        assert eventually(lambda: "Timed out" in trainer.logs[1].read_text(), 300)
        assert "in _pp_broadcast_prev_sampled_token_ids" in trainer.logs[1].read_text()


@pytest.mark.matrix
@pytest.mark.vllm("==0.35.*")
def test_a_kernel_that_goes_wrong_on_one_of_two_ranks_stops_the_trainer(tmp_path):
    with Trainer(tmp_path, "v2", AUDIT, tensor_parallel_size=2).running() as trainer:
        trainer.generate(PENALISED, HOT)
        (tmp_path / "fault.1").touch()
        with pytest.raises(RankError):
            until_it_stops(trainer, PENALISED)
        assert "and no engine can take it out safely" in trainer.logs[1].read_text()


@pytest.mark.matrix
@pytest.mark.vllm(">=0.23,!=0.26.*")
def test_two_replicas_draw_as_they_are_seeded_and_each_acts_on_its_own_audit(tmp_path):
    replicas = {"data_parallel_size": 2, "seed_by_rank": True}
    with Trainer(tmp_path, RUNNER, AUDIT, **replicas).running() as trainer:
        first, second = trainer.each("generate", [HOT])
        assert first != second
        trainer.each("reseed", 0, 0)
        trainer.generate(HOT)  # now they agree
        assert_whole_answers(trainer, mixes(6))

        right, patch = trainer.generate(PENALISED), f"{RUNNER}_penalties"
        (tmp_path / "fault.1").touch()

        def has_fallen_back():
            assert trainer.generate(PENALISED) == right
            return on_both(trainer, patch, "backend") == ["triton", "torch"]

        assert eventually(has_fallen_back, 240)
