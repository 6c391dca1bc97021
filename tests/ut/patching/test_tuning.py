"""The file that `bench --save` writes, as a later start reads it."""

import os
import sys

import pytest

from ascend_patches.core.profiles import PROFILES
from ascend_patches.errors import PatchError
from ascend_patches.patching import tuning
from tests.support.world import FIXTURES

FORMAT_1 = FIXTURES / "tuning_format_1.json"
TEXT = FORMAT_1.read_text()
DEFAULT = PROFILES["910b"].tiling.sparse_share


def share_after_start(world):
    world.start()
    return sys.modules["ascend_patches.core.runtime"].profile.tiling.sparse_share


def test_a_format_1_file_still_tunes(world):
    world.plug_in_npu()
    world.set(ASCEND_PATCHES_TUNING=FORMAT_1)
    assert share_after_start(world) == 0.03125
    assert world.logged() == []


def test_a_later_start_finds_what_was_saved(world):
    world.plug_in_npu()
    world.set(XDG_CONFIG_HOME=world.folder / "config")
    tuning.save(tuning.path_of(os.environ), "Ascend910B3", 0.25)
    assert share_after_start(world) == 0.25


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "cannot be read"),
        ("", "damaged"),
        (TEXT[:30], "damaged"),
        ("[]", "damaged"),
        ('{"format": 1}', "'chip' is missing"),
        (TEXT.replace("0.03125", "NaN"), "not a number from 0 to 1"),
        (TEXT.replace("0.03125", "true"), "not a number from 0 to 1"),
        (TEXT.replace("0.03125", "3"), "not a number from 0 to 1"),
        (TEXT.replace("B3", "B4"), "measured on 'Ascend910B4', and this is 'Ascend910B3'"),
        ('{"format": 2}', "format 2, and this release reads format 1"),
    ],
)
def test_a_refused_file_is_one_warning_and_the_defaults_serve(world, content, problem):
    path = world.folder / "tuning.json"
    if content is not None:
        path.write_text(content)
    world.plug_in_npu()
    world.set(ASCEND_PATCHES_TUNING=path)
    assert share_after_start(world) == DEFAULT
    assert world.scores().scale(5) == 15
    (warning,) = world.logged()
    assert str(path) in warning
    assert problem in warning
    assert "bench --save" in warning


def test_a_refused_file_stops_a_strict_start(world):
    world.set(ASCEND_PATCHES_TUNING=FORMAT_1, ASCEND_PATCHES_STRICT="1")
    with pytest.raises(RuntimeError, match="this is '910b profile, no NPU'"):
        world.start()


def test_a_user_with_no_home_folder_starts_untuned(world, mocker):
    del os.environ["XDG_CONFIG_HOME"]
    os.environ.pop("HOME", None)
    mocker.patch("pwd.getpwuid", side_effect=KeyError)
    assert share_after_start(world) == DEFAULT
    assert world.logged() == []


def test_a_home_folder_that_is_closed_to_us_starts_untuned(world, mocker):
    real_stat = os.stat

    def stat(path, **options):
        if str(path).endswith("tuning.json"):
            raise PermissionError(13, "Permission denied")
        return real_stat(path, **options)

    mocker.patch("os.stat", stat)
    assert share_after_start(world) == DEFAULT


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(PatchError, match=r"cannot save .*file/tuning\.json: .*Choose another path"):
        tuning.save(tmp_path / "file" / "tuning.json", "Ascend910B3", 0.25)
