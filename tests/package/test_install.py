"""What a user installs, away from the checkout, beside vLLM and vllm-ascend."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", ROOT, clone)
    run(sys.executable, "-m", "build", "--installer", "uv", cwd=clone)
    wheel, sdist = (next(clone.glob(f"dist/*.{suffix}")) for suffix in ("whl", "tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_it_installs_and_runs_the_main_job(kind, sources, tmp_path):
    run(*PIP, "install", "--target", tmp_path / "site", sources[kind])
    shutil.copy(ROOT / "examples" / "generate.py", tmp_path)
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "ASCEND_PATCHES_STRICT": "1"}
    output = run(sys.executable, "generate.py", cwd=tmp_path, env=env)
    answers = dict(re.findall(r"^patches (off|on) .* -> '(.*)'$", output, re.MULTILINE))
    assert set(answers["off"].split()) <= {"yes", "no"}, output
    assert answers["on"].startswith(" Paris"), output
    assert re.search(r"v1_step served [1-9]\d* steps, on the triton back end", output), output
    # An install into an empty folder brings every dependency, so these are none of them.
    brought = {path.name for path in (tmp_path / "site").iterdir()}
    assert not brought & {"torch", "vllm", "triton", "numpy"}


def test_the_wheel_holds_the_package_and_its_data_alone(sources):
    with zipfile.ZipFile(sources["wheel"]) as wheel:
        names = [name for name in wheel.namelist() if ".dist-info/" not in name]
    assert {name.split("/")[0] for name in names} == {"ascend_patches"}
    data = {Path(name).name for name in names if not name.endswith(".py")}
    assert data == {"patch_registry.yaml", "drift_baseline.json", "py.typed"}


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12"])
def test_a_folder_of_wheels_serves_an_air_gapped_aarch64_host(python, sources, tmp_path):
    host = [
        "--platform",
        "manylinux2014_aarch64",
        "--python-version",
        python,
        "--only-binary=:all:",
    ]
    run(*PIP, "download", *host, "--dest", tmp_path / "wheels", sources["wheel"])
    offline = ["--isolated", "--no-index", "--find-links", tmp_path / "wheels"]
    run(*PIP, "install", *host, *offline, "--target", tmp_path / "site", "ascend_patches")
    assert (tmp_path / "site" / "bin" / "ascend-patches").exists()
    assert list((tmp_path / "site" / "yaml").glob("_yaml.*aarch64*.so"))
