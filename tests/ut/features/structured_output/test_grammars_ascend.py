"""vLLM's own validation, manager and back ends, with a tokenizer of bytes.

Each case raises if it finds a fault. All run in two processes: with the patches, and without.
"""

import json
import random
import re
from functools import partial
from unittest import mock

from ascend_patches.features.structured_output import grammar_cases as cases
from ascend_patches.features.structured_output.grammar_cases import END, EOS, ROLE, Server
from tests.e2e.engines import release_is
from tests.support.patched_host import on_patched_host

VERIFIED = {
    "grammar_holds": cases.HOLDS,
    "grammar_errors": cases.ERRORS,
    "grammar_backends": cases.BACKENDS,
}


def whatever_the_masks_allow_fits(backend):
    """Steps with random draft tokens, of which many are wrong."""
    rng, server, ends = random.Random(0), Server(backend), set()
    for _ in range(30):
        request, said = server.admit({"regex": "(ab|<[a-z]>){2,3}"}, stop_token_ids=[*b"z"]), []
        grammar = request.structured_output_request.grammar
        while not {EOS, END, *b"z"} & set(said):
            drafts, new = grammar.validate_tokens(rng.choices([*b"aabb<>z", END, ROLE], k=3)), []
            for row, draft in zip(server.allowed(request, drafts), [*drafts, None], strict=True):
                assert draft is None or draft in row
                new.append(rng.choice(sorted(row)))
                if new[-1] != draft:
                    break
            assert grammar.accept_tokens("0", new)
            assert request.stop_reason is None
            said += new
        assert re.fullmatch("(ab|<[a-y]>){2,3}", server.tokenizer.decode(said[:-1]))
        ends.add(said[-1])
    assert ends == {EOS, END, *b"z"}


def special_token_is_text(expected, **options):
    server = Server()
    assert (ROLE in server.allowed(server.admit({"regex": ".{9}"}, **options))[0]) == expected


def a_tag_names_special_tokens():
    server = Server()
    tag = {"type": "tag", "begin": "<role>", "content": {"type": "const_string", "value": "a"}}
    source = json.dumps({"type": "structural_tag", "format": tag | {"end": "<end>"}})
    request = server.admit({"structural_tag": source})
    assert server.say(request, [ROLE, *b"a", END])
    assert request.stop_reason is None


def an_unmasked_token_is_not_the_clients_fault():
    request = Server().admit({"regex": "a"})
    assert not request.structured_output_request.grammar.accept_tokens("0", [0])
    assert request.stop_reason is None


def guidance_cannot_start():
    server, name = Server(), "vllm.v1.structured_output.GuidanceBackend.__post_init__"
    with mock.patch(name, side_effect=ValueError("odd")) as start:
        assert server.fitting({"json": {"minimum": 5}}, "7", "7") == ["7", "7"]
        refused = server.admit({"json": {"type": "integer", "multipleOf": 5}})
    assert "guidance back end cannot start" in refused.stop_reason
    assert start.call_count == 1


def schema(schema, right, wrong):
    return partial(cases.enforced, {"json": schema}, json.dumps(right), json.dumps(wrong))


NUMBER, NULL = {"type": "integer"}, {"type": "null"}
DEEP = '{"type": "array", "items":' * 2000 + "{}" + "}" * 2000
# The case, the releases on which it runs, and any on which it fails without the patches.
# An empty range is all of them.
CASES = {
    "xgrammar's masks": (partial(whatever_the_masks_allow_fits, "xgrammar"), "", "<0.28"),
    "guidance's masks": (partial(whatever_the_masks_allow_fits, "guidance"), "", ""),
    "outlines' masks": (partial(whatever_the_masks_allow_fits, "outlines"), "", ""),
    "a special token": (partial(special_token_is_text, False), "", "<0.33"),
    "one that is kept": (partial(special_token_is_text, True, skip_special_tokens=False), "<0.33"),
    "a structural tag": (a_tag_names_special_tokens, "<0.28"),
    "an unmasked token": (an_unmasked_token_is_not_the_clients_fault, ""),
    "a large tokenizer": (partial(cases.in_turn, 1, 70), ">=0.16,<0.35", ""),
    "after xgrammar": (partial(cases.in_turn, -1, 70), ">=0.16,<0.35"),
    "guidance cannot start": (guidance_cannot_start, "", ""),
    "a list of types": (schema({"type": ["integer", "null"], "minimum": 7}, 8, 3), "", "<0.14"),
    "allOf": (schema({"allOf": [NUMBER, {"minimum": 500}]}, 501, 3), "", "<0.31"),
    "a limit beside anyOf": (schema({"anyOf": [NUMBER, NULL], "minimum": 7}, None, 3), "", ""),
    "required alone": (
        schema({"items": {"type": "object", "required": ["a"]}}, [{"a": 1}], [{}]),
        "",
        "",
    ),
    "guidance refuses": (schema(NUMBER | {"enum": [7], "minimum": 5, "not": NULL}, 7, 8), ""),
    "a deep schema": (partial(cases.refusal, {"json": DEEP}), "", "<0.32"),
    # Without the patch, this one ends the process.
    "NUL comes first": (partial(cases.enforced, {"regex": "\0?a"}, "a", "b"), "<0.27"),
}


def run_all(names):
    everything = {name: case for name, (case, *_) in CASES.items()}
    for table in VERIFIED.values():
        everything |= table
    errors = {}
    for name in names:
        try:
            everything[name]()
        except Exception as error:
            errors[name] = repr(error)[:300]
    return errors


def names_for(column):
    return [
        name
        for name, row in CASES.items()
        if len(row) > column and release_is(row[1]) and release_is(row[column])
    ]


def test_every_case_passes_with_the_patches():
    names = [*names_for(1), *(name for table in VERIFIED.values() for name in table)]
    assert on_patched_host("910b", run_all, names) == {}


def test_each_fault_shows_without_them():
    names = [*names_for(2), *(name for table in VERIFIED.values() for name in table)]
    errors = on_patched_host("910b", run_all, names, without=list(VERIFIED))
    print(json.dumps(errors, indent=1))
    assert set(names_for(2)) - set(errors) == set()
    assert [patch for patch, table in VERIFIED.items() if not errors.keys() & table] == []
