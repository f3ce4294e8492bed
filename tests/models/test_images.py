"""Images, through `images=` and `--image`."""

import base64
import io
import json
from pathlib import Path

import pytest

from prometheus import AgentRunner, ConfigError, EchoModel, OpenAIModel
from support import cli
from support.wire_formats import refusal, responds, said

PNG = b"\x89PNG\r\n\x1a\n...."
KINDS = {"png": PNG, "jpeg": b"\xff\xd8\xff\xe1....", "gif": b"GIF89a....", "webp": b"RIFF\n\0\0\0WEBP"}


def url_of(kind):
    return f"data:image/{kind};base64,{base64.b64encode(KINDS[kind]).decode()}"


def images_in(message):
    return [part["image_url"]["url"] for part in message["content"][1:]]


@pytest.mark.parametrize("kind", KINDS)
def test_an_image_is_known_by_its_bytes_not_its_name(serve, kind):
    server, path = serve("done"), Path("my photo é.bmp")
    path.write_bytes(KINDS[kind])

    AgentRunner(OpenAIModel("m")).run("look", images=[path, str(path), KINDS[kind], url_of(kind)])

    (message,) = server.requests[0]["messages"]
    assert message["content"][0] == {"type": "text", "text": "look"}
    assert images_in(message) == [url_of(kind)] * 4


def test_a_url_is_passed_on_unfetched_and_needs_no_list(serve):
    server = serve("done")

    AgentRunner(OpenAIModel("m")).run("look", images=f"{server.url}/cat.png")

    assert images_in(server.requests[0]["messages"][0]) == [f"{server.url}/cat.png"]


def test_the_responses_api_gets_images_in_its_own_form(serve):
    server = serve(responds(said("done")))

    AgentRunner(OpenAIModel("m", api="responses")).run("look", images=[PNG])

    assert server.requests[0]["input"][0]["content"] == [
        {"type": "input_text", "text": "look"},
        {"type": "input_image", "image_url": url_of("png"), "detail": "auto"},
    ]


def test_images_stay_in_a_stored_history_and_only_the_tasks_outlast_an_overflow(serve):
    server = serve("a cat", refusal(413), "a dog")
    runner = AgentRunner(OpenAIModel("m"))
    history = json.loads(json.dumps([each.to_dict() for each in runner.run("look", images=[PNG]).messages]))

    assert runner.run("and this", history, [KINDS["gif"]]).output == "a dog"
    assert images_in(server.requests[1]["messages"][0]) == [url_of("png")]
    assert url_of("png") not in json.dumps(server.requests[2])
    assert images_in(server.requests[2]["messages"][-1]) == [url_of("gif")]


BAD = {
    "missing": "missing.png",
    "folder": ".",
    "empty": b"",
    "svg": b"<svg/>",
    "bare base64": "iVBORw0KGgo" * 1000,
    "none": None,
    "open file": io.StringIO(),
}


@pytest.mark.parametrize("image", BAD.values(), ids=BAD)
def test_what_is_no_image_is_refused_in_a_line(image):
    with pytest.raises(ConfigError, match="image") as caught:
        AgentRunner(EchoModel()).run("look", images=[image])

    assert len(str(caught.value)) < 500


def test_an_image_that_is_too_large_is_refused_with_the_limit():
    with pytest.raises(ConfigError, match="20 MB"):
        AgentRunner(EchoModel()).run("look", images=[PNG.ljust(20 * 2**20 + 1)])


def test_the_command_line_takes_several_images_and_names_a_bad_one(serve):
    server = serve("done")
    Path("a.png").write_bytes(PNG)
    Path("b.gif").write_bytes(KINDS["gif"])

    good = cli("run", "--image", "a.png", "--image", "b.gif", "compare them")
    bad = cli("run", "--image", "c.png", "look at it")

    assert (good.stdout, bad.returncode, len(server.requests)) == ("done\n", 2, 1)
    assert images_in(server.requests[0]["messages"][-1]) == [url_of("png"), url_of("gif")]
    assert "c.png" in bad.stderr
