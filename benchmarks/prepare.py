"""Tokenises prose into `.peers/text.npz`, so that the benchmarks can then run offline."""

import argparse
from pathlib import Path

import dashscope
import numpy as np
from tokenizers import Tokenizer

from benchmarks.contenders import FOLDER


def tokenise(text: str) -> dict[str, list[int]]:
    """Use a real tokeniser of about each size, since how ids cluster decides a scatter's cost."""
    t5, xlm = map(Tokenizer.from_pretrained, ("google-t5/t5-small", "FacebookAI/xlm-roberta-base"))
    return {
        "32000": t5.encode(text).ids,
        "151936": dashscope.get_tokenizer("qwen-turbo").encode(text),
        "262144": xlm.encode(text).ids,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="+", type=Path, help="UTF-8 prose, a megabyte or more")
    text = "\n".join(path.read_text("utf-8") for path in parser.parse_args().text)
    FOLDER.mkdir(exist_ok=True)
    tokens = {vocab: np.array(ids, np.int32) for vocab, ids in tokenise(text).items()}
    np.savez_compressed(FOLDER / "text.npz", **tokens)
    for vocab, ids in tokens.items():
        print(f"vocabulary {vocab}: {len(ids):,} tokens, {len(set(ids)):,} distinct")


if __name__ == "__main__":
    main()
