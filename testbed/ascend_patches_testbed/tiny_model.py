"""A tiny Llama whose logits are known exactly: `logits_after(last_token)`, whatever came before.

Its words are `w000` to `w996`, written with no spaces, and three special tokens. Left alone it
counts around a ring of four (`w008 w009 w010 w011 w008 ...`), so draft tokens are often right.
Its next choices are the rest of the ring and the end of the text. A quarter of the rings lead to
`</think>`, and a quarter to `</s>`. No two logits of a row are equal.

    python -m ascend_patches_testbed.tiny_model FOLDER    # writes model/, eagle/ and moe/ in it
"""

import functools
import json
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

VOCAB = 1000  # no multiple of a tile, so the last rank's shard is padded
THINK, END_THINK, EOS = 997, 998, 999
RING = 4
STATES = 64  # a token's row is that of its id modulo this; also the hidden size
MAX_LENGTH = 512
EXPERTS = 4

_SPECIAL = {THINK: "<think>", END_THINK: "</think>", EOS: "</s>"}
# The ring's next word, the one after, a far word, the end, the ring's rest, and more far words.
_BEST = (4.0, 3.25, 2.75, 2.25, 1.75, 1.25, 0.75, 0.25, -0.25, -0.75)
_ENDS_OF_RINGS = {3: END_THINK, 14: EOS}  # by state modulo 16
_MOE_CONFIG = {
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    "num_key_value_heads": 2,
    "partial_rotary_factor": 1.0,
    "first_k_dense_replace": 0,
    "moe_intermediate_size": STATES,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "num_nextn_predict_layers": 1,
}

Weights = dict[str, NDArray[np.float64]]


def text(*tokens: int) -> str:
    return "".join(_SPECIAL.get(token, f"w{token:03}") for token in tokens)


def logits_after(token: int) -> NDArray[np.float64]:
    return _table()[token % STATES]


@functools.cache
def _table() -> NDArray[np.float64]:
    """Multiples of 1/128 below 16, which float16 holds exactly."""
    rng = np.random.default_rng(0)
    table = np.empty((STATES, VOCAB))
    for state, row in enumerate(table):
        ring = [state - state % RING + (state + step) % RING for step in range(1, RING + 1)]
        far = rng.permutation(np.arange(STATES, THINK))[:5].tolist()
        row[:] = -4 - rng.permutation(VOCAB) / 128
        best = [*ring[:2], far[0], EOS, *ring[2:], *far[1:]]
        row[best] = _BEST + rng.integers(-12, 13, len(best)) / 128
        if special := _ENDS_OF_RINGS.get(state % 16):
            row[[special, ring[0]]] = row[[ring[0], special]]
    table.flags.writeable = False
    return table


def write_model(folder: Path, layers: int = 1) -> None:
    """More layers change no logit. Each pipeline stage needs one."""
    _save(folder, _model(layers), layers)
    _save_tokenizer(folder)


def write_drafter(folder: Path) -> None:
    """An EAGLE head for that model."""
    from_embedding = np.hstack([_guesses(), np.zeros((STATES, STATES))])
    _save(folder, {"fc.weight": from_embedding, **_idle_layer("layers.0")})


def write_moe(folder: Path, layers: int = 1) -> None:
    """A GLM-4.5 with the same logits, and an MTP head that guesses as the EAGLE head does.

    The embedding is some states behind, and each layer's experts move the state on by one. So a
    token that misses a layer, or goes to the wrong experts, gets another token's logits.
    """
    step_back = np.roll(np.eye(STATES), -1, axis=0)
    weights = _model(0)
    weights["model.embed_tokens.weight"] = np.roll(weights["model.embed_tokens.weight"], -layers, 1)
    for index in range(layers + 1):
        weights |= _layer_of_experts(f"model.layers.{index}")
    head = f"model.layers.{layers}"
    weights |= {
        f"{head}.{x}.weight": np.ones(STATES) for x in ("enorm", "hnorm", "shared_head.norm")
    }
    from_embedding = step_back @ np.roll(_guesses(), -layers, axis=1)
    weights[f"{head}.eh_proj.weight"] = np.hstack([from_embedding, np.zeros((STATES, STATES))])
    _save(folder, weights, layers, **_MOE_CONFIG)
    _save_tokenizer(folder)


def _model(layers: int) -> Weights:
    # A one-hot row of this length passes through the norm unchanged, and the layer adds nothing.
    length = STATES**0.5
    weights = {
        "model.embed_tokens.weight": length * np.eye(STATES)[np.arange(VOCAB) % STATES],
        "model.norm.weight": np.ones(STATES),
        "lm_head.weight": _table().T / length,
    }
    for layer in (f"model.layers.{index}" for index in range(layers)):
        weights |= {f"{layer}.input_layernorm.weight": np.ones(STATES), **_idle_layer(layer)}
    return weights


def _guesses() -> NDArray[np.float64]:
    """A drafter guesses as the model does, except that it mistakes every fifth state."""
    states = np.arange(STATES)
    taken_for = np.where(states % 5 == 0, states ^ 1, states)
    return np.eye(STATES)[taken_for].T


def _idle_layer(prefix: str) -> Weights:
    shapes = {f"self_attn.{x}_proj": (2 * STATES, STATES) for x in "qkv"}
    shapes["self_attn.o_proj"] = (STATES, 2 * STATES)
    shapes |= {f"mlp.{x}_proj": (STATES, STATES) for x in ("gate", "up", "down")}
    weights = {f"{prefix}.{name}.weight": np.zeros(shape) for name, shape in shapes.items()}
    return {**weights, f"{prefix}.post_attention_layernorm.weight": np.ones(STATES)}


def _layer_of_experts(prefix: str) -> Weights:
    """The shared expert removes the state. Its own two experts, and no others, add the next."""
    eye = np.eye(STATES)
    knows = (np.arange(STATES) - np.arange(EXPERTS)[:, None]) % EXPERTS < 2
    weights = {name: value for name, value in _idle_layer(prefix).items() if ".mlp." not in name}
    weights[f"{prefix}.input_layernorm.weight"] = np.ones(STATES)
    weights[f"{prefix}.mlp.gate.weight"] = knows / 4
    weights[f"{prefix}.mlp.gate.e_score_correction_bias"] = np.zeros(EXPERTS)
    adds = {f"experts.{i}": np.roll(eye, 1, axis=0) * states for i, states in enumerate(knows)}
    for expert, matrix in {"shared_experts": -eye, **adds}.items():
        # The gate's input is 32, which SiLU leaves as it is.
        for name, value in {"gate": 4 * eye, "up": eye / 32, "down": matrix}.items():
            weights[f"{prefix}.mlp.{expert}.{name}_proj.weight"] = value
    return weights


def _save(folder: Path, weights: Weights, layers: int = 1, **other_config: object) -> None:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": STATES,
        "intermediate_size": STATES,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "head_dim": STATES,
        "max_position_embeddings": MAX_LENGTH,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "torch_dtype": "float16",
        "bos_token_id": None,
        "eos_token_id": EOS,
        **other_config,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: np.ascontiguousarray(value, np.float16) for name, value in weights.items()}
    save_file(tensors, folder / "model.safetensors")


def _save_tokenizer(folder: Path) -> None:
    tokenizer = Tokenizer(models.WordLevel({text(i): i for i in range(VOCAB)}, unk_token=text(0)))
    word = Regex(r"w\d{3}|<[^>]+>")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(word, "removed", invert=True)
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": text(EOS),
        "chat_template": "{{ messages[0]['content'] }}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_all(folder: Path) -> None:
    write_model(folder / "model")
    write_drafter(folder / "eagle")
    write_moe(folder / "moe", layers=3)


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
