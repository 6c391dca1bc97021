"""A bad word is banned however the tokenizer spells it, and a list that fitted still does."""

from unittest import mock

import pytest

from ascend_patches.core import runtime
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
    counts = []
    for tokenizer in (byte_level(), small_tokenizer()):
        banned_sequences(tokenizer, ["first"])
        with mock.patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
            banned_sequences(tokenizer, WORDS)
        counts.append(encode.call_count)
        with pytest.raises(Exception, match=r"at least one token|index out of range"):
            banned_sequences(tokenizer, [" "])
    return counts, sum(runtime.errors.values())


def test_a_word_is_tokenised_twice_as_in_the_release_and_a_bad_one_is_no_error_of_ours():
    assert on_patched_host("910b", encodings_and_errors) == ([2 * len(WORDS)] * 2, 0)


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
