"""Each patch has one `Check`, which a server can load as it binds the patch."""

import ast
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import ascend_patches
from ascend_patches.core import runtime
from ascend_patches.core.registry import loader
from ascend_patches.harness.checks import check_of
from ascend_patches.patching import audit
from ascend_patches.self_check.trials import trial_of

PATCHES = {patch.id: patch for patch in loader.load()}


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_each_auditor_is_for_a_function_of_its_patch_and_each_kernel_has_a_trial(patch):
    functions = {str(target.code).removeprefix(f"{patch.feature}.") for target in patch.targets}
    assert check_of(patch).auditors.keys() <= functions
    assert trial_of(patch) or not patch.operation


def test_the_self_check_times_a_patch_only_where_other_code_may_serve():
    assert check_of(PATCHES["v1_top_k_top_p"]).workload
    assert trial_of(PATCHES["v1_top_k_top_p"]).workload is None
    assert trial_of(PATCHES["v1_penalties"]).workload


def test_loading_every_check_imports_nothing_heavy():
    script = """if True:
        import sys, torch
        from ascend_patches.core.registry import loader
        from ascend_patches.harness.checks import check_of
        assert all(map(check_of, loader.load()))
        print(*{"vllm", "vllm_ascend", "triton", "torch_npu", "torch._dynamo"} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_a_check_that_does_not_load_costs_the_audit_and_not_the_patch(mocker):
    patch = replace(PATCHES["v1_penalties"], id="unloadable")
    mocker.patch.object(runtime, "audit_share", 1.0)
    mocker.patch.dict(sys.modules, {f"{patch.feature}.check": None})
    warn = mocker.patch.object(runtime.logger, "warning")
    assert audit.audited(patch, patch.targets[0].code, print) is print
    assert "unloadable" in warn.call_args.args
    runtime.forget_counts()


def test_the_package_imports_nothing_from_unittest():
    for file in Path(ascend_patches.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "unittest" not in ast.unparse(node), file
