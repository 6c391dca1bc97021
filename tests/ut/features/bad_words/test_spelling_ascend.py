"""A bad word is banned however the tokenizer spells it, and a list that fitted still does."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

from ascend_patches.core import runtime
from ascend_patches.features.bad_words.encoder import encoder_of
from ascend_patches.harness.driver import CPU
from ascend_patches.harness.front_end import banned_sequences, small_tokenizer
from ascend_patches.harness.request import Request
from ascend_patches.harness.v2 import v2_driver
from tests.support.patched_host import on_patched_host
from tests.support.real_tokenizers import byte_level

WORDS = ("Jupiter", " exaggerated", "cat", "cats", "the cat", "木星", "42")


def texts_that_pass():
    """For each tokenizer, the texts whose own tokens hold no banned sequence."""
    found = []
    for tokenizer in (byte_level(), small_tokenizer()):
        found.append([])
        for word in WORDS:
            sequences = banned_sequences(tokenizer, [word])
            assert len(sequences) <= 2
            assert all(tokenizer.decode(ids).strip() == word.strip() for ids in sequences)
            for text in (before + word.strip() for before in ("", "is ", 'is "', "is\n")):
                ids = tokenizer.encode(text, add_special_tokens=False)
                if not any(ids[-len(sequence) :] == sequence for sequence in sequences):
                    found[-1].append(text)
    return found


def test_a_bad_word_is_banned_after_a_space_and_with_none():
    in_bytes, in_pieces = on_patched_host("910b", texts_that_pass, without=["bad_word_spelling"])
    assert {"is Jupiter", "is exaggerated"} <= set(in_bytes)
    assert {'is "cat', "is\n木星"} <= set(in_pieces)
    assert on_patched_host("910b", texts_that_pass) == [[], []]


def encodings_and_errors():
    from ascend_patches.features.bad_words import spelling

    counts = []
    for tokenizer in (byte_level(), small_tokenizer()):
        banned_sequences(tokenizer, ["first"])
        encode = mock.Mock(wraps=encoder_of(tokenizer))
        with mock.patch.object(spelling, "encoder_of", return_value=encode):
            banned_sequences(tokenizer, WORDS)
        counts.append(encode.call_count)
        with pytest.raises(Exception, match=r"at least one token|index out of range"):
            banned_sequences(tokenizer, [" "])
    return counts, sum(runtime.errors.values())


def test_a_word_is_tokenised_twice_as_in_the_release_and_a_bad_one_is_no_error_of_ours():
    assert on_patched_host("910b", encodings_and_errors) == ([2 * len(WORDS)] * 2, 0)


def ban_while_a_prompt_is_tokenised():
    """The server tokenises prompts in another thread. This one stays in the middle of a prompt."""
    from tokenizers.pre_tokenizers import PreTokenizer

    tokenizer, inside, done = byte_level(), threading.Event(), threading.Event()
    alone = banned_sequences(tokenizer, WORDS)
    splitter = tokenizer.backend_tokenizer.pre_tokenizer

    def pre_tokenize(text):
        if not inside.is_set():
            inside.set()
            done.wait(60)
        splitter.pre_tokenize(text)

    held = PreTokenizer.custom(SimpleNamespace(pre_tokenize=pre_tokenize))
    tokenizer.backend_tokenizer.pre_tokenizer = held
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tokenizer, "a prompt", truncation=True, max_length=1)
        assert inside.wait(60)
        try:
            return banned_sequences(tokenizer, WORDS) == alone
        finally:
            done.set()


@pytest.mark.vllm("<0.19")
def test_bad_words_are_served_while_a_prompt_is_tokenised():
    with pytest.raises(RuntimeError, match="Already borrowed"):
        on_patched_host("910b", ban_while_a_prompt_is_tokenised, without=["bad_word_spelling"])
    assert on_patched_host("910b", ban_while_a_prompt_is_tokenised)


def texts_tokenised_otherwise():
    texts = [*WORDS, "", " ", "a<|im_end|> b", "<think>", "x</think>\n", "Café 😀", "<unk>"]
    differing = []
    for tokenizer in (byte_level(), small_tokenizer()):
        tokenizer.add_tokens(["<think>", "</think>"])
        tokenizer("another client's prompt", truncation=True, max_length=1)
        ours = list(map(encoder_of(tokenizer), texts))
        assert tokenizer.backend_tokenizer.truncation["max_length"] == 1
        theirs = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
        differing += [text for text, a, b in zip(texts, ours, theirs, strict=True) if a != b]
    return differing


def test_words_get_the_tokenizers_own_tokens_and_leave_its_truncation_alone():
    assert on_patched_host("910b", texts_tokenised_otherwise) == []


def serve_a_full_list():
    """128 words, for each of which the release keeps one spelling. Return the token drawn."""
    import torch

    tokenizer = byte_level()
    spaced = (tokenizer.decode([token]) for token in range(20_000, 22_000))
    words = [word[1:] for word in spaced if word[0] == " " and len(tokenizer.encode(word[1:])) > 1]
    sequences = banned_sequences(tokenizer, words[:128])
    best = tokenizer.encode(" " + words[127])[0]
    driver = v2_driver([Request([1], [2], bad_words=sequences)], len(tokenizer), CPU)
    logits = torch.zeros(1, len(tokenizer))
    logits[0, best], logits[0, 5] = 200, 100
    return len(sequences), torch.as_tensor(driver.sample(logits)).ravel().tolist() == [5]


@pytest.mark.vllm_ascend(">=0.26")
def test_the_v2_sampler_holds_both_spellings_of_the_longest_list():
    faulty = on_patched_host("910b", serve_a_full_list, without=["bad_word_spelling"])
    assert (faulty, on_patched_host("910b", serve_a_full_list)) == ((128, False), (256, True))
