"""A request in the middle of decoding, as both model runners' batches take it."""

from dataclasses import dataclass, field


@dataclass
class Request:
    prompt: list = field(default_factory=lambda: [1])
    output: list = field(default_factory=list)
    drafts: list = field(default_factory=list)
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict | None = None
    logprobs: int | None = None
    seed: int | None = None
    bad_words: list = field(default_factory=list)  # lists of token ids

    @property
    def rows(self):
        """Its rows of logits: one for each draft, and one more."""
        return len(self.drafts) + 1

    @property
    def penalised(self):
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)

    def sampling_params(self):
        from vllm import SamplingParams

        others = ("prompt", "output", "drafts", "bad_words")
        params = SamplingParams(**{k: v for k, v in vars(self).items() if k not in others})
        params._bad_words_token_ids = self.bad_words or None  # the tokenizer's job
        return params
