"""The README's main job, as a user who copied it out of the checkout runs it."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.e2e import processes

# The release that the README installs.
pytestmark = pytest.mark.vllm(">=0.26,<0.27")

EXAMPLE = Path(__file__).parents[2] / "examples" / "generate.py"


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    env = processes.clean_environment()
    return processes.run([sys.executable, shutil.copy(EXAMPLE, folder)], env, folder / "out.log")


def test_the_example_shows_a_bad_word_being_kept_out(printed):
    (plain,) = re.findall(r"^plain +(.+)$", printed, re.MULTILINE)
    (steered,) = re.findall(r"^steered +(.+)$", printed, re.MULTILINE)
    assert "Paris" in plain
    assert "Paris" not in steered


@pytest.mark.parametrize("patch", ["v2_libdevice", "v2_penalties", "v2_bad_words"])
def test_the_example_shows_calls_of_the_patchs_triton_kernel(printed, patch):
    assert re.search(rf"^{patch} +applied +triton +[1-9]", printed, re.MULTILINE), printed
