"""Fetches what the benchmarks read into `.peers/`, so that they can then run offline."""

import argparse
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import dashscope
import numpy as np
from tokenizers import Tokenizer

from benchmarks.peers import FOLDER, RELEASES

_FAR_FROM_SAMPLING = {
    *("models", "entrypoints", "fused_moe", "kv_transfer", "quantization", "third_party", "lora"),
    *("attention", "kernels", "benchmarks", "tool_parsers", "transformers_utils", "compilation"),
    *("mamba", "fla", "device_communicators", "model_loader", "tokenizers", "renderers", "parser"),
}


def tokenise(text: str) -> dict[str, list[int]]:
    """Use a real tokeniser of about each size, since how ids cluster decides a scatter's cost."""
    t5, xlm = map(Tokenizer.from_pretrained, ("google-t5/t5-small", "FacebookAI/xlm-roberta-base"))
    return {
        "32000": t5.encode(text).ids,
        "151936": dashscope.get_tokenizer("qwen-turbo").encode(text),
        "262144": xlm.encode(text).ids,
    }


def is_needed(name: str) -> bool:
    return name.endswith(".py") and not _FAR_FROM_SAMPLING & set(name.split("/"))


def fetch_source(package: str, version: str) -> None:
    target = FOLDER / f"{package}-{version}.zip"
    if target.exists():
        return
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*pip, "-d", folder, f"{package}=={version}"], check=True)
        with (
            zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel,
            zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as sources,
        ):
            for name in wheel.namelist():
                if is_needed(name):
                    sources.writestr(name, wheel.read(name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="+", type=Path, help="UTF-8 prose, a megabyte or more")
    text = "\n".join(path.read_text("utf-8") for path in parser.parse_args().text)
    FOLDER.mkdir(exist_ok=True)
    for package, version in RELEASES:
        fetch_source(package, version)
    tokens = {vocab: np.array(ids, np.int32) for vocab, ids in tokenise(text).items()}
    np.savez_compressed(FOLDER / "text.npz", **tokens)
    for vocab, ids in tokens.items():
        print(f"vocabulary {vocab}: {len(ids):,} tokens, {len(set(ids)):,} distinct")


if __name__ == "__main__":
    main()
