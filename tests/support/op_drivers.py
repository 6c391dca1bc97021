"""Drivers for the operations alone, which need no vLLM and so run on any GPU machine."""

import numpy as np
import torch

from ascend_patches.features.bad_words import v1_ops as bad_word_ops
from ascend_patches.features.bad_words.v2_ops import SlotBadWords
from ascend_patches.features.history.rows import HostRows
from ascend_patches.features.history.slots import Histories
from ascend_patches.features.history.watched_output import WatchedOutput
from ascend_patches.features.penalties import v1_ops as penalty_ops
from ascend_patches.features.penalties.v2_ops import SlotPenalties
from ascend_patches.harness.driver import Driver
from tests.support.fixtures.ops import DEVICE


class Slots(Driver):
    """Keeps slots as the V2 runner does, the first request in the last slot."""

    def __init__(self, requests, vocab, sparse_share=None):
        self.sparse_share = sparse_share
        super().__init__(requests, vocab, DEVICE)

    def build(self):
        count, vocab = len(self.requests), self.vocab
        # A fixed width and stale content, as in a server.
        self.histories = self.ints(np.full((count, -(-self.max_length // 2048) * 2048), 3))
        self.prompt_lens, self.total_lens = np.zeros(count, int), self.ints([0] * count)
        self.bits = self.histories.new_zeros(count, -(-vocab // 32))
        self.counts = self.histories.new_zeros(count, vocab)
        histories = Histories(self.histories, self.total_lens)
        self.penalties = SlotPenalties(histories, self.bits, self.counts, self.sparse_share)
        self.words = SlotBadWords(histories, count, 1024, vocab)
        self._join(range(count))

    def slot(self, index):
        return len(self.requests) - 1 - index

    def step(self):
        slots = [self.slot(n) for n, r in enumerate(self.requests) for _ in self.depths(r)]
        rows = (slots, self.inputs(), [depth for _, depth in self.rows()])
        return tuple(map(self.ints, rows))

    def process(self, logits):
        self.penalties.apply(logits, self.step(), len(self.requests))
        return logits

    def advance(self, tokens):
        for index, (request, new) in enumerate(zip(self.requests, tokens, strict=True)):
            for token in new:
                slot = self.slot(index)
                self.histories[slot, len(request.prompt) + len(request.output)] = token
                self.total_lens[slot] += 1
                if 0 <= token < self.vocab:
                    self.counts[slot, token] += 1
                request.output.append(token)

    def replace(self, index, request):
        self.requests[index] = request
        self._join([index])

    def _join(self, indices):
        for index in indices:
            request, slot = self.requests[index], self.slot(index)
            history = request.prompt + request.output
            self.histories[slot, : len(history)] = self.ints(history)
            self.prompt_lens[slot], self.total_lens[slot] = len(request.prompt), len(history)
            self.words.stage(slot, request.bad_words)
        self.words.flush(self.prompt_lens)
        self.penalties.set_strengths(*np.array([r.penalties for r in self.requests[::-1]]).T)
        slots = [self.slot(n) for n in indices if self.requests[n].penalties != (1, 0, 0)]
        self.penalties.admit(slots, self.ints(self.prompt_lens))


class SlotWords(Slots):
    def process(self, logits):
        self.words.apply(logits, self.step())
        return logits


class Lists(Driver):
    """Keeps lists as the V1 runner does, with a row for every depth of drafts."""

    def __init__(self, requests, vocab, watched=True, first_token=0):
        self.watched, self.first_token = watched, first_token
        super().__init__(requests, vocab, DEVICE)

    def build(self):
        self.outputs = [self._output(request) for request in self.requests]
        self.rebuild()

    def _output(self, request):
        if not self.watched:
            return list(request.output)
        return WatchedOutput(request.output, request.prompt, request.penalties != (1, 0, 0))

    def rebuild(self):
        longest = max(len(request.prompt) for request in self.requests)
        prompts = [r.prompt + [10**6] * (longest - len(r.prompt)) for r in self.requests]
        self.prompts = torch.tensor(prompts, device=DEVICE)
        self.strengths = tuple(torch.tensor([r.penalties for r in self.requests], device=DEVICE).T)

    def host_rows(self):
        drafts = [request.drafts for request in self.requests]
        return HostRows(self.outputs, drafts, [len(tokens) + 1 for tokens in drafts])

    def process(self, logits):
        rows = self.host_rows()
        penalty_ops.apply(logits, rows, self.prompts, self.strengths, self.first_token, self)
        return logits

    def advance(self, tokens):
        for request, output, new in zip(self.requests, self.outputs, tokens, strict=True):
            request.output += new
            output += new

    def replace(self, index, request):
        self.requests[index], self.outputs[index] = request, self._output(request)
        self.rebuild()


class ListWords(Lists):
    def process(self, logits):
        words = {n: r.bad_words for n, r in enumerate(self.requests) if r.bad_words}
        bad_word_ops.apply(logits, words, self.host_rows(), self.first_token)
        return logits
