"""Text, thinking, vendor fields, usage and the framing of streams."""

import json
import random

import pytest

from prometheus import AgentRunner, OpenAIModel, Usage
from support import Raw, chunk, stream
from support.wire_formats import A, call, calling, deltas, framed, piece, play, shredded

both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


@pytest.mark.parametrize(
    "text",
    [
        "<think>\nhm\n</think>\n\ndone",
        "\n <think></think>done",
        "<thinking>hm</thinking>done",
        "[THINK]hm[/THINK]done",
        "<thought>hm</thought>done",
        "<think>hm</think>\n<think>hm</think>\ndone",
    ],
)
def test_thinking_is_in_neither_the_answer_nor_the_stream(serve, text):
    serve(text, deltas(*(chunk(content=letter) for letter in text)))

    whole, streamed = play(), play(streamed=True)

    assert whole.output == streamed.output == "done"
    assert "".join(each.text for each in streamed.events if each.type == "text") == "done"


@pytest.mark.parametrize(
    "text",
    [
        "hm\n</think>\n\ndone",
        "hm</think>\n\ndone",
        "hm.</think>done",
        "hm. </think>\ndone",
        "hm\n</think>done",
        "</think>done",
        "hm</think>\r\ndone",
    ],
)
def test_thinking_that_the_template_opened_is_taken_back(serve, text):
    serve(deltas(*(chunk(content=letter) for letter in text)))

    run = play(streamed=True)

    assert run.output == run.shown == "done"


@pytest.mark.parametrize("text", ["Use <think>x</think> tags.", "```\n</think>\n```", "End with `</think>`.", "<thin"])
def test_an_answer_may_speak_of_thinking(serve, text):
    serve(deltas(*(chunk(content=letter) for letter in text)))

    run = play(streamed=True)

    assert run.output == run.shown == text


@pytest.mark.parametrize(
    "text",
    [
        'Qwen closes its reasoning with "</think>", then answers.',
        "The closing tag (</think>) comes first.",
        "Split the text at </think> and keep the rest.",
        "First line.\nA tag:</think>, in the second.\nThird line.",
        '{"stop":["</think>"]}',
    ],
)
def test_a_lone_closing_tag_in_the_middle_of_a_line_is_part_of_the_answer(serve, text):
    serve(text, deltas(*(chunk(content=letter) for letter in text)))

    whole = play()
    streamed = play(streamed=True)

    assert whole.output == text
    assert streamed.output == streamed.shown == text


@pytest.mark.parametrize("text", ["Like this:\n```\nhm</think>\n```\nSee?", "Like this:\n~~~\n</think>done\n~~~"])
def test_a_lone_closing_tag_in_code_is_part_of_the_answer_wherever_it_stands(serve, text):
    serve(text)

    assert play().output == text


@both_ways
def test_thinking_that_mentions_its_closing_tag_ends_at_the_real_one(serve, streamed):
    serve('I must write "</think>" soon.\n</think>\n\ndone')

    assert play(streamed).output == "done"


def test_the_stream_shows_what_the_whole_reply_says_however_it_is_split(serve):
    words = ["<think>", "</think>", "<", "[", "\n\n", " ", "`", "```", "word", "é", "😀", "<tool_call>", "[THINK]"]
    server, model, rng = serve(), OpenAIModel("m"), random.Random(1)
    for _ in range(40):
        text = "".join(rng.choices(words, k=rng.randint(1, 7)))
        units = text.replace("😀", "\ud83d\ude00")  # Servers split between the halves of a pair.
        cuts = sorted(rng.choices(range(len(units)), k=4))
        parts = [units[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        server.replies += [text, stream([*(chunk(content=part) for part in parts), chunk("stop")])]
        seen = []

        whole = model.complete([])
        streamed = model.complete([], on_text=seen.append, on_retry=lambda *_, seen=seen: seen.clear())

        assert (whole.content or "") == (streamed.content or "") == "".join(seen), parts


@both_ways
def test_content_may_come_as_parts(serve, streamed):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}
    serve({"content": [thinking, {"type": "text", "text": "do"}, "ne"], "tool_calls": []})

    assert play(streamed).output == "done"


@both_ways
@pytest.mark.parametrize(
    "message, reason",
    [
        ({"content": None, "reasoning_content": "hm", "finish": "length"}, "length"),
        ({"content": "half", "finish": "MAX_TOKENS"}, "length"),
        ({"content": "half", "finish": "model_context_window_exceeded"}, "length"),
        ({"content": "half", "finish": "content_filter"}, "refused"),
        ({"content": "half", "finish": "content_filter: PROHIBITED_CONTENT"}, "refused"),
        ({"content": None, "refusal": "I won't."}, "refused"),
        (calling(call("ping", ""), finish="content_filter"), "refused"),
        ({"content": "<think>and never stops"}, "invalid_output"),
        ({"content": " \n"}, "invalid_output"),
    ],
)
def test_half_an_answer_is_not_a_success(serve, message, reason, streamed):
    serve(message)

    run = play(streamed)

    assert (run.stop_reason, run.ran) == (reason, [])


def test_an_empty_reply_is_asked_for_again_and_never_sent_back_empty(serve):
    server = serve({"content": None}, "done")

    assert play().output == "done"
    assert all(each["content"] and "tool_calls" not in each for each in server.requests[1]["messages"])


TEXT = "a\u2028é\x85中"
BODY = framed([chunk(content=TEXT[:2]), chunk(content=TEXT[2:]), chunk("stop")])
END = "data: [DONE]\n\n"
FRAMINGS = {
    "plain": BODY + END,
    "crlf": (BODY + END).replace("\n", "\r\n"),
    "no space": (BODY + END).replace("data: ", "data:"),
    "no blank lines": (BODY + END).replace("\n\n", "\n"),
    "no done": BODY,
    "no last line break": BODY.rstrip("\n"),
    "no finish": framed([chunk(content=TEXT)]) + END,
    "byte order mark": "\ufeff" + BODY + END,
    "comments and fields": ": PROCESSING\n\nretry: 5\nid: 1\nevent: message\n" + BODY + END,
    "data over lines": BODY.replace('"delta":', '\ndata: "delta":') + END,
    "empty data": "data:\n\ndata: {}\n\n" + BODY + END,
    "null data": "data: null\n\n" + BODY + END,
    "ping": "event: ping\ndata: 2027-01-01 12:00:00\n\n" + BODY + END,
    "no choices or delta": framed([{"choices": []}, {"choices": [{"index": 0}]}, {"error": None}]) + BODY + END,
    "message again": BODY + framed([{"choices": [{"message": {"content": TEXT}, "finish_reason": "stop"}]}]) + END,
    "second choice": framed([{"choices": [{"index": 1, "delta": {"content": "x"}}]}]) + BODY + END,
    "rubbish after done": BODY + END + "data: {\n\n",
}


@pytest.mark.parametrize("body", FRAMINGS.values(), ids=FRAMINGS)
def test_streams_are_read_in_any_framing(serve, body):
    serve(*(shredded(body, seed) for seed in range(2)), "asked again")

    for _ in range(2):
        run = play(streamed=True)
        assert run.output == run.shown == TEXT


@both_ways
@pytest.mark.parametrize(
    "body", [BODY + END, "\n \n" + json.dumps({"choices": [{"message": {"content": TEXT}}]})], ids=["events", "json"]
)
def test_a_server_may_stream_or_not_whatever_it_was_asked(serve, body, streamed):
    serve(Raw(body))

    run = play(streamed)

    assert (run.output, run.shown) == (TEXT, TEXT * streamed)


@both_ways
@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "why"},
        {"reasoning": "why"},
        {"reasoning_details": [{"type": "reasoning.encrypted", "data": each} for each in "AB"]},
    ],
)
def test_vendor_fields_go_back_under_their_name_and_only_to_their_server(serve, fields, streamed):
    signed = call("lookup", A, extra_content={"google": {"thought_signature": "SIG"}})
    home = serve(calling(signed, **fields), "done")
    history = json.loads(json.dumps([each.to_dict() for each in play(streamed).messages]))
    other = serve("done")

    for server in (home, other):
        AgentRunner(OpenAIModel("m", server.url)).run("more", history)

    plain = {"role": "assistant", "content": "", "tool_calls": [call("lookup", A)]}
    assert [each["messages"][1] for each in home.requests[1:]] == [{**plain, **fields, "tool_calls": [signed]}] * 2
    assert other.requests[0]["messages"][1] == plain


def test_an_empty_reasoning_content_goes_back_too(serve):
    """A server in thinking mode demands the field beside every call, even where it had no thought."""
    server = serve(calling(call("lookup", A), reasoning_content=""), "done")

    play()

    assert server.requests[1]["messages"][1].get("reasoning_content") == ""


def test_streamed_reasoning_is_joined_by_type_and_index(serve):
    parts = [(0, {"text": "A"}), (0, {"text": "B", "signature": ""}), (0, {"signature": "S"}), (1, {"text": "C"})]
    chunks = [chunk(reasoning="r", reasoning_details=[{"type": "t", "index": i, **part}]) for i, part in parts]
    server = serve(deltas(*chunks, piece(A, "lookup", index=0, id="c1")), "done")

    play(streamed=True)

    sent = server.requests[1]["messages"][1]
    assert sent["reasoning"] == "rrrr"
    assert sent["reasoning_details"] == [
        {"type": "t", "index": 0, "text": "AB", "signature": "S"},
        {"type": "t", "index": 1, "text": "C"},
    ]


def test_whole_reasoning_blocks_go_back_as_they_came(serve):
    blocks = [{"type": "thinking", "thinking": each, "signature": f"of {each}"} for each in "AB"]
    server = serve(calling(call("lookup", A), thinking_blocks=blocks), "done")

    play()

    assert server.requests[1]["messages"][1]["thinking_blocks"] == blocks


COUNTS = {"prompt_tokens": 9, "completion_tokens": 2}
USAGES = {
    "cached": ([{"usage": {**COUNTS, "prompt_tokens_details": {"cached_tokens": 4}}}], Usage(9, 2, 4)),
    "cache hits": ([{"usage": {**COUNTS, "prompt_cache_hit_tokens": 4}}], Usage(9, 2, 4)),
    "running totals": ([{"usage": {**COUNTS, "completion_tokens": 1}}, {"usage": COUNTS}], Usage(9, 2)),
    "zeros last": ([{"usage": COUNTS}, {"usage": {"prompt_tokens": 0}}], Usage(9, 2)),
    "nulls": ([{"usage": {"prompt_tokens": None, "prompt_tokens_details": None}}], Usage()),
    "in the choice": ([{"choices": [{"index": 0, "delta": {}, "usage": COUNTS}]}], Usage(9, 2)),
}


@pytest.mark.parametrize("chunks, usage", USAGES.values(), ids=USAGES)
def test_usage_is_read_wherever_it_is(serve, chunks, usage):
    serve(deltas(chunk(content="done"), *chunks))

    assert play(streamed=True).usage == usage
