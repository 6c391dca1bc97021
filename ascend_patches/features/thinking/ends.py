"""Asks the model's reasoning parser what ends a thought. A budget may force a longer phrase."""

from typing import Any

from ascend_patches.core import runtime
from ascend_patches.errors import summarise


def note_own_ends(original: Any, self: Any, model_config: Any) -> None:
    """The configuration carries them to the workers, which have no tokenizer.

    They are plain lists and no record of ours, since vLLM pickles the configuration.
    """
    from vllm.reasoning import ReasoningParserManager
    from vllm.tokenizers import cached_tokenizer_from_config

    original(self, model_config)
    if not (self.reasoning_parser and self.reasoning_start_token_ids) or hasattr(
        self, "_ascend_ends"
    ):
        return
    try:
        make_parser = ReasoningParserManager.get_reasoning_parser(self.reasoning_parser)
        tokenizer = cached_tokenizer_from_config(model_config=model_config)
        # Some parsers look for no thought unless the chat template was asked for one.
        parser = make_parser(tokenizer, chat_template_kwargs={"enable_thinking": True})
        self._ascend_ends = _own_ends(parser, tokenizer, self.reasoning_start_token_ids)
    except Exception as error:  # a parser may be a plugin, which must not stop the start here
        runtime.logger.warning(
            "ascend_patches: the reasoning parser %s does not say what ends a thought (%s). A "
            "thinking budget will look only for reasoning_end_str.",
            self.reasoning_parser,
            summarise(error),
        )


def _own_ends(parser: Any, tokenizer: Any, start: list[int]) -> list[list[int]]:
    """The closing tag, and each token that ends a thought without it, as a tool call's may."""
    tag = parser.reasoning_end_str
    ends = [tokenizer.encode(tag, add_special_tokens=False)] if tag else []
    if not parser.is_reasoning_end(start):
        added = tokenizer.get_added_vocab().values()
        ends += [[token] for token in added if parser.is_reasoning_end([*start, token])]
    return [end for end in ends if end]
