"""Tool calls as servers send them: whole, in fragments, oddly encoded, or left in the text."""

import json
import random
import re

import pytest

from support import chunk
from support.wire_formats import A, B, call, calling, deltas, piece, play

both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
FIRST, SECOND = dict(index=0, id="c1", name="lookup"), dict(index=1, id="c2", name="lookup")
HEAD, TAIL = '{"key"', ':"a"}'


def cases(names, table):
    return pytest.mark.parametrize(names, table.values(), ids=table)


FRAGMENTS = {
    "plain": ([piece("", **FIRST), piece(HEAD, index=0), piece(TAIL, index=0)], "a"),
    "no index": ([piece(A, "lookup", id="c1"), piece(B, "lookup", id="c2")], "a b"),
    "no index or id": ([piece(HEAD, "lookup"), piece(TAIL), piece(B, "lookup")], "a b"),
    "one index for all": ([piece(A, **FIRST), piece(B, "lookup", index=0, id="c2")], "a b"),
    "one index and id for all": ([piece(A, **FIRST), piece(B, **FIRST), piece("{}", "ping", index=0)], "a b ping"),
    "one id for all": ([piece(A, **FIRST), piece(B, "lookup", index=1, id="c1")], "a b"),
    "indexes from one": ([piece(HEAD, **SECOND), piece(TAIL, index=1)], "a"),
    "index only at first": ([piece(HEAD, **FIRST), piece(TAIL)], "a"),
    "index only later": ([piece(HEAD, "lookup", id="c1"), piece(TAIL, index=0)], "a"),
    "index counts fragments": ([piece("", **FIRST), piece(HEAD, index=1), piece(TAIL, index=2)], "a"),
    "interleaved": ([piece(HEAD, **FIRST), piece(B, **SECOND), piece(TAIL, index=0)], "a b"),
    "interleaved by id": ([piece(HEAD, "lookup", id="x"), piece(B, "lookup", id="y"), piece(TAIL, id="x")], "a b"),
    "name every time": ([piece(HEAD, **FIRST), piece(TAIL, "lookup", index=0)], "a"),
    "new id every time": ([piece(HEAD, **FIRST), piece(TAIL, index=0, id="c9")], "a"),
    "new id and name every time": ([piece("", **FIRST), piece(A, "lookup", index=0, id="c9")], "a"),
    "blank id and name": ([piece(HEAD, **FIRST), piece(TAIL, "", index=0, id="")], "a"),
    "name in pieces": ([piece("", "look", index=0, id="c1"), piece(A, "up", index=0)], "a"),
    "name last": ([piece(A, index=0, id="c1"), piece(None, "lookup", index=0)], "a"),
    "null function": ([piece(A, **FIRST), chunk(tool_calls=[{"index": 0, "function": None}])], "a"),
    "empty call at the end": ([piece(A, **FIRST), piece("", "", index=1, id="")], "a"),
    "placeholder first": ([piece("{}", **FIRST), piece(A, index=0)], "a"),
    "placeholder last": ([piece(A, **FIRST), piece("{}", index=0)], "a"),
    "whole call again": ([piece(A, **FIRST), piece(A, **FIRST)], "a"),
    "whole call after its pieces": ([piece(HEAD, **FIRST), piece(TAIL, index=0), piece(A, **FIRST)], "a"),
    "arguments again": ([piece("", **FIRST), piece(A, index=0), piece(A, index=0)], "a"),
    "arguments so far every time": ([piece(HEAD, **FIRST), piece(HEAD + ':"', index=0), piece(A, index=0)], "a"),
    "two equal calls": ([piece(A, **FIRST), piece(A, **SECOND)], "a a"),
    "finish after each call": ([piece(A, **FIRST), chunk("tool_calls"), piece(B, **SECOND)], "a b"),
    "legacy": ([chunk(function_call={"name": "lookup"}), chunk(function_call={"arguments": A})], "a"),
}


@cases("chunks, ran", FRAGMENTS)
def test_fragments_are_joined_into_the_calls_that_were_meant(serve, chunks, ran):
    serve(deltas(*chunks, finish="tool_calls"), "done")

    run = play(streamed=True)

    assert (run.ran, run.output) == (ran.split(), "done")
    assert len(run.turns[0].tool_calls) == len(run.ran)


def test_calls_survive_any_splitting_and_interleaving(serve):
    server = serve()
    for seed in range(15):
        rng = random.Random(seed)
        keys = ["".join(rng.choices('{}"\\,: é中\u2028😀', k=6)) for _ in range(3)]
        texts = {index: json.dumps({"key": key}, ensure_ascii=seed % 2) for index, key in enumerate(keys)}
        chunks = [piece("", "lookup", index=index, id=f"c{index}") for index in texts]
        while texts:
            index, size = rng.choice(list(texts)), rng.randint(1, 6)
            text = texts.pop(index)
            chunks.append(piece(text[:size], "lookup" if seed % 3 else None, index=index))
            texts.update({index: text[size:]} if text[size:] else {})
        server.replies += [deltas(*chunks, seed=seed), "done"]

        assert play(streamed=True).ran == sorted(keys), seed


WHOLE = {
    "object": (calling(call("lookup", {"key": "a"})), "a"),
    "encoded twice": (calling(call("lookup", json.dumps(A))), "a"),
    "fenced": (calling(call("lookup", f"```json\n{A}\n```")), "a"),
    "python literal": (calling(call("ping", "{'loud': True}")), "PING"),
    "raw line break": (calling(call("lookup", '{"key":"a\nb"}')), "a\nb"),
    "nothing": (calling(*(call("ping", each) for each in ("", None, "null", " "))), "ping,ping,ping,ping"),
    "numbers as text": (calling(call("add", '{"a":"2","b":"40"}')), "42"),
    "json text stays text": (calling(call("lookup", json.dumps({"key": "[1]"}))), "[1]"),
    "lone surrogate": (calling(call("lookup", '{"key":"a\\ud83d"}')), "a\ufffd"),
    "finish is stop": (calling(call("lookup", A), finish="stop"), "a"),
    "control token": (calling(call("lookup<|channel|>commentary", A)), "a"),
    "namespace": (calling(call("functions.lookup", A)), "a"),
    "flat": (calling({"name": "lookup", "arguments": A}), "a"),
}


@both_ways
@cases("message, ran", WHOLE)
def test_arguments_and_names_are_read_in_any_clear_form(serve, message, ran, streamed):
    server = serve(message, "done")

    run = play(streamed)

    assert (run.ran, run.output) == (ran.split(","), "done")
    for sent in server.requests[1]["messages"][1]["tool_calls"]:
        assert sent["type"] == "function"
        assert isinstance(json.loads(sent["function"]["arguments"]), dict)


@both_ways
def test_ids_are_made_unique_within_and_across_turns(serve, streamed):
    server = serve(calling(*(call("lookup", A, id) for id in ("c1", "c1", "", None))), calling(call("ping", "")), "ok")

    play(streamed)

    ids = [each["tool_call_id"] for each in server.requests[-1]["messages"] if each["role"] == "tool"]
    assert len(set(ids)) == 5
    assert ids[0] == "c1"
    assert all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in ids[1:])


DOUBTFUL = {
    "cut in a value": calling(call("lookup", '{"key":"ab')),
    "cut before the brace": calling(call("ping", '{"loud":true')),
    "cut before it began": calling(call("ping", ""), finish="length"),
    "two objects": calling(call("lookup", A + B)),
    "a key twice": calling(call("lookup", '{"key":"a","key":"b"}')),
    "a key twice in python": calling(call("lookup", "{'key':'a','key':'b'}")),
    "an array": calling(call("lookup", '["a"]')),
    "not a number": calling(call("add", '{"a":NaN,"b":1}')),
    "too deep": calling(call("lookup", '{"key":' + "[" * 5000 + "]" * 5000 + "}")),
    "unknown tool": calling(call("look_up", A)),
    "no name": calling(call("", A)),
    "cut in text": '<tool_call>{"name": "ping", "arguments": {"loud": tr',
    "cut in xml": "<tool_call><function=ping><parameter=loud>tr",
    "a key twice in xml": "<function=lookup><parameter=key>a</parameter><parameter=key>b</parameter></function>",
    "unclosed in xml": "<function=lookup><parameter=key>a</parameter><parameter=more>b</function>",
    "arguments beside the name": '<tool_call>{"name": "ping", "loud": true}</tool_call>',
}


@pytest.mark.parametrize("message", DOUBTFUL.values(), ids=DOUBTFUL)
def test_a_cut_or_ambiguous_call_is_never_run_and_the_model_is_told(serve, message):
    server = serve(message, "done")

    run = play()

    _, asked, told = server.requests[1]["messages"]
    assert (run.ran, run.output) == ([], "done")
    assert told["content"].startswith("error:")
    assert isinstance(json.loads(asked["tool_calls"][0]["function"]["arguments"]), dict)
    assert re.fullmatch(r"[\w-]{1,64}", asked["tool_calls"][0]["function"]["name"])


LEAK = '<tool_call>\n{"name": "lookup", "arguments": {"key": "a"}}\n</tool_call>'
LEAKS = {
    "hermes": (LEAK, "a"),
    "two": (LEAK + "\n" + LEAK.replace('"a"', '"b"'), "a,b"),
    "unclosed": (LEAK.removesuffix("</tool_call>"), "a"),
    "after prose": (f"Let me `look`. {LEAK}", "a"),
    "after thinking": (f"<think>{LEAK.replace('lookup', 'ping')}</think>{LEAK}", "a"),
    "with a fence inside": (LEAK.replace('"a"', '"```a"'), "```a"),
    "with a fence around its json": (LEAK.replace("\n{", "\n```json\n{").replace("}\n", "}\n```\n"), "a"),
    "qwen": ("<tool_call>\n<function=lookup>\n<parameter=key>\na\n</parameter>\n</function>\n</tool_call>", "a"),
    "glm": ("<tool_call>lookup\n<arg_key>key</arg_key>\n<arg_value>a</arg_value>\n</tool_call>", "a"),
    "llama": (f"<function=lookup>{A}</function>", "a"),
    "mistral": ('[TOOL_CALLS][{"name": "lookup", "arguments": {"key": "a"}}]', "a"),
    "newer mistral": (f"[TOOL_CALLS]lookup[ARGS]{A}[TOOL_CALLS]lookup[ARGS]{B}", "a,b"),
}


@cases("text, ran", LEAKS)
def test_a_call_leaked_into_text_is_run_and_not_shown(serve, text, ran):
    serve(text, "done", deltas(*(chunk(content=letter) for letter in text)), "done")

    whole, streamed = play(), play(streamed=True)

    assert whole.ran == streamed.ran == ran.split(",")
    assert "".join(each.text for each in streamed.events if each.type == "text") in ("done", "Let me `look`. done")


def test_a_call_that_comes_both_parsed_and_as_text_runs_once(serve):
    serve(calling(call("lookup", A), content=LEAK), "done")

    assert play().ran == ["a"]


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "ping", "arguments": {}}',
        f"Like so:\n```xml\n{LEAK}\n```",
        f"~~~\n{LEAK}\n~~~",
        'Write `<tool_call>{"name": "ping"}</tool_call>` for that.',
        "The <tool_call> tag opens a call.",
        "Llama writes <function=name> before the arguments.",
        "a < b, x[0] and <tool",
    ],
    ids=["json", "fence", "tildes", "code", "prose", "prose on llama", "brackets"],
)
def test_talk_of_calls_is_an_answer(serve, text):
    serve(text, deltas(*(chunk(content=letter) for letter in text)), "again")

    assert play().output == text
    run = play(streamed=True)
    assert (run.ran, run.output, run.shown) == ([], text, text)
