"""Input past a limit is refused from its sizes, with the limit stated."""

import gzip
import os
import struct
import tarfile
import zipfile

import pytest

from ascend_patches.drift import limits
from tests.support.fake_releases import SAMPLER, wheel


def claiming(path, sizes, method=zipfile.ZIP_DEFLATED):
    """A small wheel whose index gives these sizes. Unpacking it would fail, or take long."""
    with zipfile.ZipFile(path, "w", method) as archive:
        for number, size in enumerate(sizes):
            archive.writestr(f"vllm/m{number}.py", "pass\n" * 1000)
            archive.infolist()[-1].file_size = size
    return path


def sdist(path, name, size, kind=tarfile.REGTYPE):
    header = tarfile.TarInfo(name)
    header.size, header.type = size, kind
    path.write_bytes(gzip.compress(header.tobuf(tarfile.GNU_FORMAT) + bytes(2048)))
    return path


@pytest.mark.parametrize(
    ("sizes", "limit"),
    [([1500 << 20], "4 MiB for one source file"), ([3 << 20] * 500, "256 MiB of Python source")],
)
def test_a_wheel_that_unpacks_to_gigabytes(refusal, tmp_path, sizes, limit):
    assert f"limit of {limit}" in refusal(claiming(tmp_path / "a.whl", sizes))


def test_a_wheel_that_understates_a_size_or_is_packed_oddly(refusal, tmp_path):
    assert "Bad CRC" in refusal(claiming(tmp_path / "a.whl", [10]))
    assert "packed as no wheel" in refusal(claiming(tmp_path / "a.whl", [10], zipfile.ZIP_BZIP2))


def test_a_wheels_libraries_do_not_count(drift, build, tmp_path):
    path = wheel(build("0.20.0"), tmp_path / "a.whl")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("vllm/_C.so", "")
        archive.infolist()[-1].file_size = 1500 << 20
    assert drift(path)[0] == 0


def test_a_wheel_whose_index_alone_is_huge(refusal, tmp_path):
    with (tmp_path / "a.whl").open("wb") as file:
        file.seek(64 << 20)
        file.write(struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 1, 1, 64 << 20, 0, 0))
    assert "limit of 32 MiB for an archive's index" in refusal(tmp_path / "a.whl")


@pytest.mark.parametrize(
    ("member", "limit"),
    [
        (("x/data.bin", 1500 << 20), "1,024 MiB for an unpacked sdist"),
        (("x/vllm/big.py", 500 << 20), "4 MiB for one source file"),
        (("x/name", 500 << 20, tarfile.GNUTYPE_LONGNAME), "4 MiB for one header"),
    ],
)
def test_an_sdist_that_unpacks_to_gigabytes(refusal, tmp_path, member, limit):
    assert f"limit of {limit}" in refusal(sdist(tmp_path / "a.tar.gz", *member))


def test_too_many_files(refusal, build, tmp_path, monkeypatch):
    folder = build("0.20.0")
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(folder, "x")
    monkeypatch.setattr(limits, "MAX_ENTRIES", 2)
    for source in (folder, wheel(folder, tmp_path / "a.whl"), tmp_path / "a.tar.gz"):
        assert "limit of 2 files and folders" in refusal(source)


def test_a_folder_with_a_huge_file(refusal, build):
    folder = build("0.20.0")
    os.truncate(folder / "vllm/sampler.py", 1500 << 20)
    assert "limit of 4 MiB for one source file" in refusal(folder)


def test_folders_nested_too_deep(refusal, build):
    folder = build("0.20.0")
    folder.joinpath("vllm", *"x" * 70).mkdir(parents=True)
    assert "limit of 64 nested folders" in refusal(folder)


def test_a_pipe_is_never_opened(drift, refusal, build):
    folder = build("0.20.0", sampler=None)
    os.mkfifo(folder / "vllm/sampler.py")
    assert drift(folder)[0] == 1
    assert "not a plain file" in refusal(folder / "vllm/sampler.py")


DEEP = {
    "20,000 terms": "+".join(["x"] * 20_000),
    "400 terms": "+".join(["x"] * 400),
    "calls": "x" + ".f()" * 20_000,
    "signs": "-" * 20_000 + "x",
    "brackets": "[" * 20_000 + "]" * 20_000,
    "branches": "0\n    if x: pass" + "\n    elif x: pass" * 1500,
}


@pytest.mark.parametrize("name", DEEP)
def test_code_nested_too_deep(refusal, build, name):
    folder = build("0.20.0", sampler=SAMPLER.replace("logits.sync()", DEEP[name]))
    assert "limit of 150 levels of nested code" in refusal(folder)


def test_code_nested_just_inside_the_limit_is_compared(drift, build):
    nested = "[" * 140 + "]" * 140, "+".join(["x"] * 140), "f(" * 140 + ")" * 140
    assert (
        drift(build("0.20.0", sampler=SAMPLER.replace("logits.sync()", ";".join(nested))))[0] == 1
    )


def test_a_function_of_too_many_statements(refusal, build):
    folder = build("0.20.0", sampler=SAMPLER.replace("logits.sync()", "x;" * 20_000))
    assert "limit of 10,000 statements" in refusal(folder)


@pytest.mark.parametrize("name", ["vllm-0.21.0-py3-none-any.whl", "vllm-0.21.0.tar.gz"])
def test_a_download_that_is_too_large(refusal, build, tmp_path, monkeypatch, name):
    folder = build("0.21.0", padding="#" * (2 << 20))
    wheel(folder, tmp_path / "index" / name)
    monkeypatch.setattr(limits, "MAX_DOWNLOAD", 1 << 20)
    assert "limit of 1 MiB for a download" in refusal("0.21.0")
