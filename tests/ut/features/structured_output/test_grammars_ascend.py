"""vLLM's own validation, manager and back ends, with a tokenizer of bytes.

Each case raises if it finds a fault. All run in two processes: with the patches, and without.
"""

import json
import random
import re
from functools import partial
from unittest import mock

from ascend_patches.features.structured_output import grammar_cases as cases
from ascend_patches.features.structured_output import verdict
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


def outcome(schema, value, backend="auto"):
    """The masks rule an answer out, or it is refused at its end, or it is served."""
    server = Server(backend)
    request = server.admit({"json": schema})
    if not server.say(request, [*json.dumps(value).encode(), EOS]):
        return "masked"
    return (
        "refused"
        if "was not followed" in str(request.stop_reason)
        else request.stop_reason or "served"
    )


def outcomes(schema, backend="auto", **values):
    def case():
        got = {want: [outcome(schema, x, backend) for x in xs] for want, xs in values.items()}
        assert got == {want: [want] * len(xs) for want, xs in values.items()}

    return case


def judged(schema, text):
    server = Server()
    return verdict.judge_for(json.dumps(schema))([*text.encode()], server.tokenizer)


def the_check_fetches_nothing_and_gives_up_in_time():
    slow = "^(a|a)+$"
    chain = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    with (
        mock.patch("urllib.request.urlopen") as fetch,
        mock.patch.object(verdict, "_MOST_SECONDS", 0.02),
    ):
        for schema, value in [
            ({"not": {"$ref": "file:///schema.json"}}, 1),
            ({"not": {"$ref": "#"}}, 1),
            ({"pattern": slow}, "a" * 50 + "b"),
            ({"patternProperties": {slow: {}}, "additionalProperties": False}, {"a" * 50 + "b": 1}),
            ({"$ref": "#/$defs/0", "$defs": chain | {"40": {}}}, 1),
        ]:
            assert judged(schema, json.dumps(value)) is None
    assert not fetch.called
    assert "\\ud800" in judged({"additionalProperties": {"not": {}}}, r'{"\ud800": 1}')


def the_check_knows_patterns_of_keys_and_old_drafts():
    keys = {
        "properties": {"b": {}},
        "patternProperties": {"^a": NUMBER},
        "additionalProperties": NULL,
    }
    old = {"minimum": 0, "exclusiveMinimum": True, "dependencies": {"a": ["b"]}}
    for schema, right, wrong in [
        (keys, ['{"ab": 1, "b": 2, "c": null}'], ['{"ab": null}', '{"c": 1}']),
        (old, ["0.5", '{"a": 1, "b": 1}'], ["0", '{"a": 1}']),
    ]:
        assert [text for text in right + wrong if judged(schema, text)] == wrong


def an_object(**properties):
    return {"type": "object", "properties": properties}


NUMBER, NULL = {"type": "integer"}, {"type": "null"}
SHORT, A, AB = {"anyOf": [{"type": "string"}], "maxLength": 2}, {"a": 1}, {"a": 1, "b": 2}
TREE = {
    "$ref": "#/$defs/node",
    "$defs": {"node": an_object(s=SHORT, next={"anyOf": [{"$ref": "#/$defs/node"}, NULL]})},
}
MERGED = {
    "allOf": [
        {"$ref": "#/$defs/base"},
        an_object(x=an_object(b=NUMBER)) | {"required": ["x", "y"]},
    ],
    "$defs": {"base": an_object(x=an_object(a=NUMBER))},
}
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
    "xgrammar is asked for": (
        outcomes(SHORT, "xgrammar", served=["aa"], masked=["aaa"]),
        "",
        "",
    ),
    "a limit beside not": (
        outcomes({"minimum": 5, "not": {"const": 7}}, served=[6], masked=[3], refused=[7]),
        "",
        "",
    ),
    "oneOf": (
        outcomes({"oneOf": [NUMBER, {"type": "number", "maximum": 5}]}, served=[6], refused=[3]),
        "",
        "",
    ),
    "if": (
        outcomes(
            an_object(a=NUMBER, b=NUMBER)
            | {"if": {"required": ["a"]}, "then": {"required": ["b"]}},
            served=[AB, {"b": 2}],
            refused=[A],
        ),
        "",
        "",
    ),
    "keys beside anyOf": (
        outcomes(
            an_object(a=NUMBER) | {"anyOf": [an_object(b=NUMBER)]},
            served=[AB],
            masked=[{"a": None}, AB | {"c": 3}],
        ),
        "",
        "",
    ),
    "a multiple of a fraction": (outcomes({"type": "number", "multipleOf": 0.1}, served=[0.3]), ""),
    "no other keys": (
        outcomes(
            TREE,
            served=[{"s": "a", "next": {"s": "aa"}}],
            masked=[{"s": "aaa"}, {"s": "a", "b": 1}, {"next": {"b": 1}}],
        ),
        "",
    ),
    "keys that other parts name": (
        outcomes(
            MERGED,
            served=[{"x": AB, "y": 1}],
            masked=[{"x": AB | {"y": 1}, "y": 1}, {"x": A, "y": 1, "z": 1}],
        ),
        "<0.31",  # later releases give it to guidance themselves
    ),
    "no keys of another branch": (
        outcomes(
            {"anyOf": [an_object(a=NUMBER), an_object(b=NUMBER), SHORT]}, served=[A], masked=[AB]
        ),
        "",
    ),
    "keys that a schema allows": (
        outcomes(
            an_object(s=SHORT) | {"additionalProperties": NUMBER}, served=[A], masked=[{"a": None}]
        ),
        "",
    ),
    "no other items": (
        outcomes({"type": "array", "prefixItems": [SHORT]}, served=[["a"]], masked=[["a", 1]]),
        "",
    ),
    "the check's limits": (the_check_fetches_nothing_and_gives_up_in_time, ""),
    "the check's keywords": (the_check_knows_patterns_of_keys_and_old_drafts, ""),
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
