"""A pooling model samples nothing, so our sampling code costs it nothing."""

import time

import numpy as np
import pytest
from ascend_patches_testbed.tiny_model import STATES, text

from tests.e2e.deployments.launcher import Trainer, on
from tests.e2e.deployments.serving import assert_operable
from tests.e2e.operating.conftest import Server, eventually

POOLING = {"runner": "pooling", "distributed_executor_backend": "uni"}


@pytest.mark.parametrize("runner", [on("==0.23.*", "v1", in_ci=True), on("==0.35.*", "v2")])
def test_a_pooling_model_launches_none_of_our_kernels(tmp_path, runner):
    with Trainer(tmp_path, runner, **POOLING).running() as trainer:
        (embeddings,) = trainer.each("embed", [text(1, 2, 3), text(500, 8)])
        # The tiny model's hidden state is its last token, as a one-hot row.
        np.testing.assert_allclose(embeddings, np.eye(STATES)[[3, 8]], atol=1e-3)
        # `launch_grid` serves the model's own kernels, so its self-check runs.
        (launched,) = trainer.each("launched")
        ours = {x.split(".")[2] for x in launched if x.startswith("ascend_patches.features.")}
        assert ours == {"launch_grid"}

        # The interpreter compiles nothing, so a warm-up may launch only on a chip.
        assert eventually(lambda: trainer.operator.command("status", "--live")[0] == 0)
        (worker,) = trainer.operator.command("status", "--live")[1]["workers"]
        assert {x["id"] for x in worker["patches"] if x["backend"] == "triton"} <= {"launch_grid"}


@pytest.mark.matrix
@pytest.mark.vllm("==0.23.*")
def test_an_engine_that_samples_has_its_kernels_beside_pooling_ones(tmp_path):
    with Trainer(tmp_path, "v1", **POOLING).running() as trainer:
        for runner in ("generate", "pooling"):
            trainer.each("start", model="tiny", **POOLING | {"runner": runner})
        time.sleep(2)  # a report may be a second old
        assert eventually(lambda: trainer.operator.ranks("v1_penalties")[0]["backend"] == "triton")


@pytest.mark.matrix
@pytest.mark.vllm("==0.23.*")
def test_a_pooling_server_can_be_seen_and_switched(tmp_path):
    server = Server(tmp_path, "310p", ranks=1)
    server.arguments.append("--runner=pooling")
    with server.running():
        answer = server.http.post("/v1/embeddings", json={"input": text(500, 8)})
        (item,) = answer.raise_for_status().json()["data"]
        np.testing.assert_allclose(item["embedding"], np.eye(STATES)[8], atol=1e-3)
        assert_operable(server, ranks=1)
