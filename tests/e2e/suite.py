"""The conformance suite on one host: every engine setting, against the reference.

    python -m tests.e2e.suite 910b v1                         # prints each fault
    python -m tests.e2e.suite 310p v1 --engines ngram --scenarios top_k mixes
    python -m tests.e2e.suite 910b v1 --without --store       # for the table in the docs

vLLM is imported once, and each engine is a fork. vllm-ascend must be on the path.
"""

import argparse
import fnmatch
import gc
import importlib
import os
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import ascend_patches_testbed as testbed
from ascend_patches_testbed import tiny_model

from tests.e2e import judge, results
from tests.e2e.driver import DiedError, EngineProcess, NotStartedError
from tests.e2e.engines import engines_for, release
from tests.e2e.options import COVERED, IRRELEVANT
from tests.e2e.results import Outcome
from tests.e2e.scenarios import scenarios_for, switching

AT_THE_START = "at the start"


def start_host(chip, runner, patches, folder):
    """Import what a worker imports, in its order."""
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0",  # so that a request joins at the step that it names
        NUMBA_DISABLE_JIT="1",  # the n-gram drafter takes longer to compile than to run
        TQDM_DISABLE="1",
        ASCEND_PATCHES_STRICT="1",
        ASCEND_PATCHES_LIVE_DIR=str(folder),
    )
    os.chdir(folder)  # vllm-ascend 0.35 writes a file where it is started
    if "VLLM_LOGGING_LEVEL" not in os.environ:
        os.environ["VLLM_LOGGING_LEVEL"] = "CRITICAL"
        warnings.simplefilter("ignore")
    # It would choose back ends by their speed in the interpreter, and seldom a kernel.
    os.environ.setdefault("ASCEND_PATCH_SELF_CHECK", "0")
    gc.disable()
    testbed.start(chip, runner, patches=patches)
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    current_platform.pre_register_and_update()
    load_general_plugins()
    for module in ("vllm.entrypoints.llm", "vllm.v1.engine.core", "xgrammar"):
        importlib.import_module(module)
    if hasattr(type(current_platform), "register_triton_kernel_overrides"):
        current_platform.register_triton_kernel_overrides()
    for module in ("worker.worker", "patch.worker", "ops"):
        importlib.import_module(f"vllm_ascend.{module}")
    if runner == "v2":
        importlib.import_module("vllm_ascend.worker.v2.model_runner")
    assert ("ascend_patches" in sys.modules) == patches
    gc.freeze()  # an engine collects garbage ten times as it starts
    gc.enable()


def use_step_kernels(folder):
    """The tiny model's rows are too short for them. Each one that runs leaves a file."""
    from ascend_patches.device.launch import Launcher
    from ascend_patches.features.step import rows

    def launch(launcher, *arguments, launch=Launcher.__call__):
        if ".step." in (kernel := launcher._kernel.fn).__module__:
            (folder / f"{kernel.__name__}.launched").touch()
        launch(launcher, *arguments)

    rows.KERNEL_VOCABULARIES, Launcher.__call__ = [tiny_model.VOCAB], launch


def public_fields():
    from vllm import SamplingParams

    fields = {name for name in SamplingParams.__struct_fields__ if not name.startswith("_")}
    if unknown := fields - COVERED - IRRELEVANT.keys():
        raise SystemExit(f"tests/e2e/options.py neither covers nor rules out {sorted(unknown)}")
    return fields


def switchable(runner):
    from ascend_patches.patching.process import manager

    active = {each.id for each in manager().snapshot() if each.state in ("applied", "pending")}
    other = "v2_" if runner == "v1" else "v1_"
    return [
        patch.id
        for patch in manager().patches
        if patch.id in active and not patch.restart and not patch.id.startswith(other)
    ]


def run_scenario(process, engine, scenario):
    """Its outcome, the places of its random draws, and vLLM's counters."""
    requests, fresh = scenario.requests, len(scenario.requests) - scenario.repeats
    try:
        answers, counts = process.run(requests, scenario.pause)
        places = judge.check_all(requests[:fresh], answers[:fresh], engine).places
        judge.check_all(requests[fresh:], answers[fresh:], engine)
        judge.check_distribution(places)
        scenario.check(requests, answers, engine)
        subjects = answers[: len(answers) - scenario.bystanders]
        refusals = [answer.refusal for answer in subjects if answer.refusal]
        if len(refusals) < sum(bool(answer.refusal) for answer in answers):
            raise judge.WrongError("a request with no options is refused")
    except DiedError as error:
        return Outcome("crash", str(error)), [], Counter()
    except judge.WrongError as error:
        return Outcome("wrong", str(error)), [], Counter()
    assert counts["vllm:num_preemptions"] or not scenario.must_preempt, "nothing was preempted"
    if len(refusals) == len(subjects):
        return Outcome("refused", refusals[0]), places, counts
    return Outcome("right"), places, counts


def run_engine(engine, arguments, scenarios, settled):
    """Yield each scenario's row, name and outcome. Rows in `settled` are left out."""
    process, all_places, totals = EngineProcess(arguments), [], Counter()
    try:
        process.run([])
        for scenario in (each for each in scenarios if each.row not in settled):
            outcome, places, counts = run_scenario(process, engine, scenario)
            all_places += places
            totals += counts
            yield scenario.row, scenario.name, outcome
    except (NotStartedError, DiedError) as error:
        verdict = "refused" if isinstance(error, NotStartedError) else "crash"
        for scenario in scenarios:
            yield scenario.row, scenario.name, Outcome(verdict, f"{AT_THE_START}: {error}")
        return
    finally:
        process.close()
    if not engine.only:
        try:
            judge.check_distribution(all_places)
            yield "draws", "all draws together", Outcome("right")
        except judge.WrongError as error:
            yield "draws", "all draws together", Outcome("wrong", str(error))
    if engine.drafts and totals["vllm:generation_tokens"] > 500:  # enough to see both
        drafted = totals["vllm:spec_decode_num_draft_tokens"]
        assert 0 < totals["vllm:spec_decode_num_accepted_tokens"] < drafted, totals


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("chip")
    parser.add_argument("runner")
    parser.add_argument("--without", action="store_true", help="do not load ascend_patches")
    parser.add_argument("--kernels", action="store_true", help="draw with the step's kernels")
    parser.add_argument("--engines", nargs="+", help="see tests/e2e/engines.py")
    parser.add_argument("--scenarios", nargs="+", help="their names, or their rows in the table")
    parser.add_argument("--store", nargs="?", const=results.STORED, type=Path, metavar="FOLDER")
    args = parser.parse_args()
    if args.store and args.scenarios:
        parser.error("only all of an engine's scenarios can be stored")
    store = args.store and args.store.absolute()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        start_host(args.chip, args.runner, not args.without, folder)
        tiny_model.write_all(folder)
        if args.kernels:
            use_step_kernels(folder)
        records = list(_run(args, folder))
        if args.kernels:
            print("launched:", *sorted(path.stem for path in folder.glob("*.launched")))
    if store:
        run = results.Run(release(), args.chip, args.runner, not args.without)
        results.store(store, run, records, keep_others=bool(args.engines))
    faults = sum(outcome.is_fault for *_, outcome in records)
    print(f"{faults} faults in {len(records)} scenarios", flush=True)
    os._exit(int(faults > 0 or not records))  # tearing torch and vLLM down takes seconds


def _run(args, models):
    # The other chips run kernels, which are slow to interpret.
    size = 8 if args.chip == "310p" else 4
    settled, wanted = set(), set(args.scenarios or ())
    for engine in engines_for(args.chip, args.runner):
        scenarios = scenarios_for(engine, public_fields(), size)
        if engine.switching and not args.without:
            ids = fnmatch.filter(switchable(args.runner), engine.switching)
            # Together where kernels are interpreted, unless the user has asked for these.
            one_by_one = args.chip == "310p" or "switching" in wanted
            groups = [[patch_id] for patch_id in ids] if one_by_one else [ids]
            scenarios += [switching(group, engine) for group in groups]
        scenarios = [
            scenario
            for scenario in scenarios
            if scenario.row not in settled
            and (not wanted or {scenario.name, scenario.name.split(":")[0], scenario.row} & wanted)
        ]
        if not scenarios or (args.engines and engine.name not in args.engines):
            continue
        began, verdicts, last = time.monotonic(), Counter(), None
        arguments = engine.arguments(models, args.runner)
        for row, name, outcome in run_engine(engine, arguments, scenarios, settled):
            verdicts[outcome.verdict] += 1
            is_news = outcome.is_fault or outcome.detail.startswith(AT_THE_START)
            if is_news and outcome != last:
                print(
                    f"{outcome.verdict.upper()} [{engine.name}] {name}: {outcome.detail}",
                    flush=True,
                )
            last = outcome
            # Without the package, the table needs only a row's first fault, and restarts are slow.
            if outcome.is_fault and args.without and args.store:
                settled.add(row)
            yield engine.name, row, name, outcome
        print(f"{engine.name}: {dict(verdicts)} in {time.monotonic() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
