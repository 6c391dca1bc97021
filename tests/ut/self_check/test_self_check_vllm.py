"""The self-check, through the release's real classes, with sabotaged kernels."""

import importlib
import multiprocessing
import random
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import ascend_patches
from ascend_patches.cli.main import main
from ascend_patches.core import runtime
from ascend_patches.device import timing
from ascend_patches.features.penalties import crossover
from ascend_patches.features.penalties.check import CHECKS, V2PenaltiesDriver
from ascend_patches.features.penalties.reference import penalties
from ascend_patches.harness import scenarios
from ascend_patches.harness.checks import Model
from ascend_patches.harness.driver import CPU
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.patching import process, tuning
from ascend_patches.self_check import run, trials
from tests.support import sabotage
from tests.support.sabotage import sabotaged
from tests.support.samplers import record_of

# The V1 kernel is the quicker to interpret, and the check is the same for every patch.
ON_V1 = pytest.mark.vllm(">=0.26,<0.27")
ON_V2 = pytest.mark.vllm(">=0.35")
BOTH_RUNNERS = pytest.mark.parametrize(
    "runner", [pytest.param("v1", marks=ON_V1), pytest.param("v2", marks=ON_V2)]
)
DRIVERS = {"v1": V1Driver, "v2": V2PenaltiesDriver}


@pytest.fixture
def start_worker(start, rules, tmp_path):
    launches = rules()

    def start_worker(runner="v1", strict=False, chip="cuda", gather=lambda own: [own], **settings):
        """Return the patch's record, and the kernels that the start launched."""
        only = {"ASCEND_PATCHES_ONLY": f"{runner}_penalties", "XDG_CACHE_HOME": str(tmp_path)}
        # On cuda, no grid limit keeps the release's code out.
        start(chip, strict=strict, **only | settings)
        launches.clear()
        model = Model(CPU, 200, torch.float32, 128, frozenset([runner]), requests=2)
        run.at_start(process.manager(), model, gather)
        return record_of(f"{runner}_penalties"), {launch.kernel for launch in launches}

    return start_worker


@pytest.fixture
def timed(mocker):
    """Put a clock that the test sets in place of the device's, which the interpreter has not."""
    mocker.patch.object(trials, "is_interpreted", return_value=False)

    def timed(triton, torch, release):
        def time(step, *_):
            step()
            record = next(r for r in ascend_patches.status() if r.state == "applied")
            return {"triton": triton, "torch": torch, None: release}[record.backend]

        mocker.patch.object(trials, "median_microseconds", time)

    return timed


def assert_serves_rightly(runner="v1"):
    driver = DRIVERS[runner]([scenarios.penalised(random.Random(0), 64, 5, 3, 0)], 64)
    for _ in range(12):
        scenarios.compare(driver, penalties, torch.float32)


@BOTH_RUNNERS
def test_a_sound_kernel_serves_and_a_later_start_launches_nothing(start_worker, mocker, runner):
    logged = mocker.patch.object(runtime.logger, "info")
    generators = (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
    )
    first, launched = start_worker(runner, strict=True)
    assert (first.backend, first.fallback, first.calls) == ("triton", None, 0)
    assert first.verdict == "right; the kernel serves"
    assert f"self-check of {runner}_penalties: right" in logged.call_args.args[1]
    assert (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
    ) == generators
    assert launched
    assert start_worker(runner, strict=True) == (first, set())


@pytest.mark.parametrize(
    ("runner", "fault"),
    [
        pytest.param("v1", sabotage.wrong, marks=ON_V1),
        pytest.param("v1", sabotage.wrong_on_its_tenth_launch, marks=ON_V1),
        pytest.param("v1", sabotage.writes_a_neighbours_row, marks=ON_V1),
        pytest.param("v2", sabotage.wrong_on_its_tenth_launch, marks=ON_V2),
    ],
)
def test_a_wrong_kernel_never_serves(start_worker, warnings_logged, runner, fault):
    with sabotaged(fault):
        record, _ = start_worker(runner)
        assert (record.state, record.backend) == ("applied", "torch")
        assert "the kernel gives wrong results" in record.fallback
        assert f"self-check of {runner}_penalties: failed" in warnings_logged()[0]
        assert_serves_rightly(runner)
    # The verdict is kept.
    assert start_worker(runner) == (record, set())


@ON_V1
def test_a_failed_check_stops_a_strict_start_and_fails_verify_and_status(
    start_worker, start, capsys, tmp_path
):
    with sabotaged(sabotage.wrong):
        with pytest.raises(ascend_patches.PatchError, match=r"STRICT.*v1_penalties.*wrong results"):
            start_worker(strict=True)
        for command in ("status", "verify"):
            start(
                "cuda",
                strict=False,
                ASCEND_PATCHES_ONLY="v1_penalties",
                XDG_CACHE_HOME=str(tmp_path),
            )
            assert main([command]) == 1
            assert "failed: the kernel gives wrong results" in capsys.readouterr().out


@ON_V1
def test_wrong_torch_code_never_serves(start_worker, mocker):
    mocker.patch("ascend_patches.features.penalties.v1_ops._with_torch")
    record, _ = start_worker()
    assert (record.backend, record.fallback[:26]) == ("triton", "the torch code gives wrong")
    assert_serves_rightly()


@BOTH_RUNNERS
def test_a_patch_that_is_wrong_on_both_back_ends_gives_way_or_its_requests_are_refused(
    start_worker, mocker, runner
):
    """On V1 it is a speed patch. On V2 it is a fix, and the release's trial fails with it."""
    mocker.patch("ascend_patches.device.backend.run")
    record, _ = start_worker(runner)
    assert (record.state, record.backend) == ("failed", None)
    assert record.verdict.endswith("the release's own code serves") == (runner == "v1")
    assert list(process.manager().refused) == ["v2_penalties"] * (runner == "v2")
    assert_serves_rightly(runner)


@ON_V1
def test_a_kernel_that_breaks_the_device_does_not_stop_every_start(start_worker, mocker):
    device = mocker.patch.object(trials, "synchronize")

    def fault(logits, launch):
        device.side_effect = RuntimeError("aicore exception")
        raise device.side_effect

    with sabotaged(fault):
        for _ in range(2):
            with pytest.raises(ascend_patches.PatchError, match=r"aicore exception.*start again"):
                start_worker()
            device.side_effect = None
        record, launched = start_worker()
    assert (record.backend, launched) == ("torch", set())


@ON_V1
def test_a_target_that_does_not_import_costs_its_patch_and_not_the_start(start_worker, mocker):
    mocker.patch.object(trials, "importlib").import_module.side_effect = ImportError("no libfoo")
    record, _ = start_worker()
    assert (record.state, "no libfoo" in record.fallback) == ("failed", True)


@ON_V1
def test_a_patch_with_nothing_to_try_that_another_rank_lacks_serves_on_none(start_worker):
    only = {"chip": "910b", "ASCEND_PATCHES_ONLY": "v2_top_k_top_p,v1_penalties"}
    start_worker(gather=lambda own: [own, own], **only)
    assert record_of("v2_top_k_top_p").verdict is None
    record, _ = start_worker(
        gather=lambda own: [own, {"v1_penalties": own["v1_penalties"]}], **only
    )
    assert record.state == "applied"
    lacking = record_of("v2_top_k_top_p")
    assert (lacking.state, lacking.fallback) == ("failed", "the patch is not available (rank 1)")
    assert "Requests that set top_k or top_p are refused" in lacking.reason
    assert list(process.manager().refused) == ["v2_top_k_top_p"]


@ON_V1
@pytest.mark.parametrize("off", ["REFUSALS", "RANK_REPORTS"])
def test_a_lost_fix_whose_requests_cannot_be_refused_stops_the_start(start_worker, off):
    settings = {"chip": "910b", "ASCEND_PATCHES_ONLY": "v2_top_k_top_p", f"ASCEND_PATCH_{off}": "0"}
    with pytest.raises(ascend_patches.PatchError, match="set ASCEND_PATCH_V2_TOP_K_TOP_P=0"):
        start_worker(gather=lambda own: [own, {}], **settings)


@ON_V1
@pytest.mark.parametrize("is_pinned", [True, False])
def test_a_fix_whose_code_does_not_load_stops_a_start_on_the_pinned_code_alone(
    start, mocker, is_pinned
):
    importlib.import_module("vllm.v1.worker.gpu.metrics.logits")
    mocker.patch.dict(sys.modules, {"ascend_patches.features.nan_count.v2": None})
    if not is_pinned:
        mocker.patch("ascend_patches.drift.recognition.still_holds", return_value=False)
    stops = pytest.raises(ascend_patches.PatchError, match="set ASCEND_PATCH_V2_LIBDEVICE=0")
    with stops if is_pinned else nullcontext():
        start(strict=False, ASCEND_PATCHES_ONLY="v2_libdevice")
    assert record_of("v2_libdevice").state == "failed"


@ON_V1
def test_a_verdict_is_not_kept_for_a_start_with_other_patches(start_worker):
    """Whether the release's code may serve, for one, depends on `launch_grid`."""
    start_worker(chip="910b")
    _, launched = start_worker(chip="910b", ASCEND_PATCHES_ONLY="v1_penalties,v2_top_k_top_p")
    assert launched


@ON_V1
@pytest.mark.parametrize(("is_slow", "backend"), [(False, "triton"), (True, "torch")])
def test_a_slow_kernel_gives_way(start_worker, mocker, is_slow, backend):
    """On this clock, every step takes a microsecond and whatever it sleeps."""
    waits = []
    mocker.patch.object(sabotage, "time").sleep = waits.append
    mocker.patch.object(timing, "time").perf_counter = lambda: waits.append(1e-6) or sum(waits)
    mocker.patch.object(trials, "is_interpreted", return_value=False)
    with sabotaged(sabotage.slow, lambda: is_slow):
        record, _ = start_worker(strict=True)
    assert (record.backend, record.fallback, record.verdict[:6]) == (backend, None, "right;")


@ON_V1
@pytest.mark.parametrize(
    ("times", "state", "backend"),
    [
        ((100, 99, 98), "applied", "triton"),
        ((100, 50, 200), "applied", "torch"),
        ((100, 200, 50), "skipped", None),
    ],
)
def test_the_fastest_right_code_serves(start_worker, timed, mocker, times, state, backend):
    timed(*times)
    record, _ = start_worker(strict=True)
    assert (record.state, record.backend, record.fallback) == (state, backend, None)
    assert "triton {} us, torch {} us, release {} us".format(*times) in record.verdict
    assert_serves_rightly()
    assert bool(record_of("v1_penalties").calls) == (state == "applied")


@ON_V2
def test_the_crossover_is_measured_unless_a_tuning_file_gives_it(
    start_worker, timed, mocker, tmp_path
):
    mocker.patch("ascend_patches.harness.edits.REPEATS", 1)
    mocker.patch.object(crossover, "measure", return_value=crossover.Crossover(0.125, 1, {}))
    timed(1, 2, 3)
    for _ in range(2):
        start_worker("v2")
        assert runtime.profile.tiling.sparse_share == 0.125
    tuning.save(tmp_path / "tuning.json", "cuda profile, no NPU", 0.25)
    start_worker("v2", ASCEND_PATCHES_TUNING=str(tmp_path / "tuning.json"))
    assert (runtime.profile.tiling.sparse_share, crossover.measure.call_count) == (0.25, 1)


@ON_V2
def test_a_crossover_of_nothing_is_no_fault_of_the_kernel(mocker):
    """A vocabulary of under 512 tokens can give that."""
    mocker.patch.object(crossover, "measure", return_value=crossover.Crossover(0.0, 1, {}))
    assert CHECKS["v2_penalties"].tune(Model(CPU, 200, torch.float32, 128))["sparse_share"] < 0.01


def kill_during_the_check(start_worker):
    forked = multiprocessing.get_context("fork")
    hanging = forked.Event()

    def hang(logits, launch):
        hanging.set()
        sabotage.never_returns(logits, launch)

    with sabotaged(hang):
        worker = forked.Process(target=start_worker)
        worker.start()
        try:
            assert hanging.wait(120)
        finally:
            worker.kill()
            worker.join()


@ON_V1
def test_a_check_that_was_killed_is_tried_again(start_worker):
    kill_during_the_check(start_worker)
    record, _ = start_worker(strict=True)
    assert (record.backend, record.fallback) == ("triton", None)


@ON_V1
def test_a_kernel_that_stopped_two_starts_stays_out_until_verify_passes(start_worker):
    for _ in range(2):
        kill_during_the_check(start_worker)
    record, launched = start_worker()
    assert (record.backend, launched) == ("torch", set())
    assert "has stopped two starts in a row" in record.fallback
    assert verify_again() == "right; the kernel serves"
    assert start_worker(strict=True)[0].backend == "triton"


def verify_again():
    manager, model = process.manager(), Model(CPU, 200, torch.float32, 128)
    patches = [patch for patch in manager.patches if patch.id == "v1_penalties"]
    return run.afresh(manager, patches, model)["v1_penalties"].text


@ON_V1
def test_ctrl_c_during_verify_costs_nothing(start_worker, start, tmp_path):
    def interrupt(logits, launch):
        raise KeyboardInterrupt

    for _ in range(2):
        start("cuda", ASCEND_PATCHES_ONLY="v1_penalties", XDG_CACHE_HOME=str(tmp_path))
        with sabotaged(interrupt), pytest.raises(KeyboardInterrupt):
            main(["verify"])
    assert verify_again() == "right; the kernel serves"
    assert start_worker(strict=True)[0].backend == "triton"


@ON_V1
@pytest.mark.parametrize(("failures", "backend"), [(1, "triton"), (2, "torch")])
def test_a_check_that_ran_out_of_memory_is_tried_again(start_worker, failures, backend):
    def run_out(logits, launch):
        if launch <= failures:
            raise RuntimeError("NPU out of memory. Tried to allocate 2.00 MiB")

    with sabotaged(run_out):
        assert start_worker()[0].backend == backend
    assert start_worker(strict=True)[0].backend == "triton"


@ON_V1
def test_a_cache_that_cannot_be_written_is_one_warning(start_worker, warnings_logged, tmp_path):
    (tmp_path / "file").touch()
    record, _ = start_worker(XDG_CACHE_HOME=str(tmp_path / "file"))
    (warning,) = warnings_logged()
    assert (record.backend, "XDG_CACHE_HOME" in warning) == ("triton", True)
