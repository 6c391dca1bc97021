"""A tiny Llama whose habits are known, so that a test can aim penalties and bad words at them.

Its words are `w0`, `w1`, ..., in rings of five. Left alone it counts around a ring for ever
(`w10 w11 w12 w13 w14 w10 ...`), so drafts are mostly right. Its next choices are to skip a word,
and to move on to the next ring. Seeded random layers make the margins depend on the context.
"""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

RING = 5
VOCAB = 2005  # no multiple of a tile, so the logits' rows are padded
HIDDEN = 256
HEAD = 64


def words(*ids):
    return " ".join(f"w{token}" for token in ids)


def write_model(folder):
    rng = np.random.default_rng(0)
    embedding = rng.standard_normal((VOCAB, HIDDEN))
    token = np.arange(VOCAB)
    ring = token - token % RING
    head = np.zeros_like(embedding)
    head[ring + (token + 1) % RING] += 7.0 * embedding
    head[ring + (token + 2) % RING] += 5.0 * embedding
    head[(token + RING) % VOCAB] += 4.5 * embedding
    weights = {
        "model.embed_tokens.weight": embedding,
        "model.norm.weight": np.ones(HIDDEN),
        "model.layers.0.input_layernorm.weight": np.ones(HIDDEN),
        **_layer("model.layers.0", rng),
        "lm_head.weight": head / HIDDEN,
    }
    _save(folder, weights)
    _save_tokenizer(folder)


def write_drafter(folder):
    """An EAGLE head that hands the last word to the model's own output layer, and so counts on."""
    keep_the_embedding = np.eye(HIDDEN, 2 * HIDDEN)
    _save(folder, {"fc.weight": keep_the_embedding, **_layer("layers.0", np.random.default_rng(1))})


def _layer(prefix, rng):
    projections = [f"self_attn.{x}_proj" for x in "qkvo"]
    projections += [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    weights = {
        f"{prefix}.{name}.weight": rng.normal(0, 0.04, (HIDDEN, HIDDEN)) for name in projections
    }
    return {**weights, f"{prefix}.post_attention_layernorm.weight": np.ones(HIDDEN)}


def _save(folder, weights):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": 1,
        "num_attention_heads": HIDDEN // HEAD,
        "max_position_embeddings": 256,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
    }
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: value.astype(np.float32) for name, value in weights.items()}
    save_file(tensors, folder / "model.safetensors")


def _save_tokenizer(folder):
    tokenizer = Tokenizer(models.WordLevel({words(i): i for i in range(VOCAB)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": "{{ messages[0]['content'] }}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
