"""A model's decode step with random weights, captured in a graph as a server captures it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


class Shape(NamedTuple):
    layers: int
    hidden: int
    heads: int
    inner: int
    kv_heads: int = 8
    head: int = 128
    context: int = 1280


MODELS = {"Qwen3-0.6B": Shape(28, 1024, 16, 3072), "Qwen3-8B": Shape(36, 4096, 32, 12_288)}
_TOY = Shape(2, 32, 4, 64, kv_heads=2, head=8, context=16)
# Layers take a few weights and KV caches in turn, so that every contender's model fits on one GPU.
# A turn reads far more than the GPU's own cache holds.
_WEIGHTS, _CACHED_REQUESTS = 2, 64


class _Model:
    def __init__(self, shape: Shape, requests: int, vocab: int, device: torch.device) -> None:
        def random(*size: int) -> torch.Tensor:
            return torch.empty(size, dtype=torch.bfloat16, device=device).normal_(std=0.02)

        _, hidden, heads, inner, kv_heads, head, context = self.shape = shape
        self.requests, self.embedding = requests, random(vocab, hidden)
        self.norm, self.head_norm, self.angles = random(hidden) + 1, random(head) + 1, random(head)
        sizes = (
            ((heads + 2 * kv_heads) * head, hidden),
            (hidden, heads * head),
            (2 * inner, hidden),
            (hidden, inner),
        )
        self.layers = [[random(*size) for size in sizes] for _ in range(_WEIGHTS)]
        self.caches = random(-(-_CACHED_REQUESTS // requests), 2, requests, kv_heads, context, head)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding[tokens]
        for number in range(self.shape.layers):
            qkv, out, gate_up, down = self.layers[number % _WEIGHTS]
            cache = self.caches[number % len(self.caches)]
            attended = self._attend(self._normed(hidden) @ qkv.T, cache)
            hidden = hidden.addmm_(attended, out.T)
            gate, up = (self._normed(hidden) @ gate_up.T).chunk(2, -1)
            hidden = hidden.addmm_(functional.silu(gate) * up, down.T)
        return self._normed(hidden) @ self.embedding.T

    def _normed(self, hidden: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(hidden, self.norm.shape, self.norm)

    def _attend(self, qkv: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
        heads, kv_heads, head = self.shape.heads, self.shape.kv_heads, self.shape.head
        each = qkv.view(self.requests, -1, heads + 2 * kv_heads, head).transpose(1, 2)
        # The product stands for the rotary embedding, which a server does in one kernel.
        qk = functional.rms_norm(each[:, :-kv_heads], (head,), self.head_norm) * self.angles
        new = each.shape[2]
        cache[0, :, :, -new:], cache[1, :, :, -new:] = qk[:, heads:], each[:, -kv_heads:]
        # The queries that share a key go in as one sequence, so that the cache is read once.
        queries = qk[:, :heads].reshape(self.requests, kv_heads, -1, head)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            attended = functional.scaled_dot_product_attention(queries, cache[0], cache[1])
        return attended.reshape(len(qkv), -1)


@functools.cache
def _model(name: str, requests: int, vocab: int, device: torch.device) -> _Model:
    return _Model(MODELS[name] if device.type == "cuda" else _TOY, requests, vocab, device)


@functools.cache
def step(
    name: str, requests: int, rows: int, vocab: int, device: torch.device
) -> Callable[[], object]:
    """`rows` is the batch's tokens, draft tokens included. The logits are made, and not used."""
    model = _model(name, requests, vocab, device)
    forward = functools.partial(model.forward, torch.arange(rows, device=device))
    if device.type != "cuda":
        return forward
    forward()  # the libraries choose their kernels outside a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        forward()
    # The graph does not keep its input alive.
    return lambda _=forward: graph.replay()


def forget() -> None:
    step.cache_clear()
    _model.cache_clear()
