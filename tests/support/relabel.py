"""Gives an installed vLLM or vllm-ascend another version number, and leaves its code alone."""

import shutil
from importlib import metadata
from pathlib import Path

NIGHTLY = "0.19.1rc2.dev3955+gcf0baa38d"


def relabel(folder, label, package="vllm_ascend"):
    """Fill `folder` and return it. Put it first on PYTHONPATH.

    vllm-ascend chooses its code by vLLM's label. To run it beside a relabelled vLLM, give it the
    true one in VLLM_VERSION; we then go by that too.
    """
    installed = metadata.distribution(package)
    source, code = Path(installed.locate_file(package)), Path(folder, package)
    code.mkdir(parents=True)
    for entry in source.iterdir():
        if entry.name not in ("_version.py", "__pycache__"):
            (code / entry.name).symlink_to(entry)
    (code / "_version.py").write_text(
        (source / "_version.py").read_text().replace(installed.version, label)
    )
    (record,) = source.parent.glob(f"{package}-*.dist-info")
    copy = Path(shutil.copytree(record, Path(folder, f"{package}-{label}.dist-info")))
    (copy / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {label}\n")
    return Path(folder)
