"""A grammar that comes again costs less, and is served as it was the first time."""

from unittest import mock

from ascend_patches.features.structured_output.grammar_cases import EOS, Server
from tests.support.patched_host import on_patched_host

MOVED = {"json": {"type": "string", "pattern": "^[ab]+$", "maxLength": 2}}


def serve_again_and_again():
    import llguidance
    import xgrammar
    from vllm.v1.structured_output import backend_guidance

    server, grammar = Server(), xgrammar.Grammar
    with mock.patch.object(grammar, "from_json_schema", wraps=grammar.from_json_schema) as validate:
        assert server.fitting({"json": {"type": "integer"}}, "1", "a", "2") == ["1", "2"]
    with mock.patch.object(backend_guidance, "llguidance", mock.Mock(wraps=llguidance)) as guidance:
        requests = [server.admit(MOVED) for _ in range(4)]
    # Each goes its own way, while the others are in the middle of theirs.
    assert all(server.say(request, b'"a') for request in requests)
    endings = (b'"', b'b"', b'bb"', b'a"')
    said = [server.say(one, [*end, EOS]) for one, end in zip(requests, endings, strict=True)]
    choices = server.fitting({"choice": ["yes", "no"]}, "yes", "no", "maybe", "no")
    refusals = 0
    for _ in range(2):
        try:
            Server("xgrammar").admit({"regex": "("})
        except Exception:
            refusals += 1
    return validate.call_count, guidance.LLMatcher.call_count, said, choices, refusals


def test_a_grammar_that_comes_again_is_neither_validated_nor_compiled_each_time():
    validated, compiled, said, choices, refusals = on_patched_host("910b", serve_again_and_again)
    assert (validated, compiled) == (1, 2)
    assert said == [True, True, False, True]
    assert (choices, refusals) == (["yes", "no", "no"], 2)
