"""The page, in headless Chromium. Screenshots go to the folder that PAGE_SHOTS names, if it is set."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from support import Raw, calls, chunk, stream
from support.served_project import Gate, Project

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MARKUP = "<img src=x onerror=document.title=1><b id=made>bold</b>"
expect.set_options(timeout=15_000)


@pytest.fixture(scope="module")
def browser():
    assert shutil.which("chromium"), "chromium is not on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def server(tmp_path):
    with Project(tmp_path) as project:
        yield project.serve()


@pytest.fixture
def script(server):
    return server.project.script


@pytest.fixture
def page(browser, server):
    """The page, opened by its link. It must throw nothing, break no policy and load nothing else."""
    faults = []
    with browser.new_context(viewport={"width": 1200, "height": 800}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.goto(f"{server.url}/#token={server.token}")
        expect(log(page)).to_contain_text("Any question.")
        yield page
    assert faults == []


def log(page):
    return page.get_by_role("log")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def past(page, prompt):
    return page.get_by_role("navigation").get_by_role("button", name=prompt)


def box(page):
    return page.get_by_label("Message")


def say(page, prompt, agent=None):
    if agent:
        page.get_by_label("Agent").select_option(agent)
    expect(button(page, "Cancel")).to_be_hidden()
    box(page).fill(prompt)
    box(page).press("Enter")


def plan(*checked, content=""):
    names = ["Gather wood", "Strike a spark", "Feed the flame"]
    return json.dumps({"content": content, "plan": [{"step_name": n, "checked": n in checked} for n in names]})


def tab_to(page, target):
    for _ in range(30):
        page.keyboard.press("Shift+Tab")
        if target.and_(page.locator(":focus")).count():
            return
    raise AssertionError("the keyboard can't reach it")


def test_a_conversation_keeps_its_history_until_a_new_chat(server, page):
    for prompt in ("one", "two"):
        say(page, prompt)
        expect(log(page)).to_contain_text(f"heard: {prompt}")
    button(page, "New chat").click()
    say(page, "three")

    expect(log(page)).to_contain_text("heard: three")
    expect(log(page)).not_to_contain_text("heard: two")
    assert [len(server.project.asked(prompt)[0]) for prompt in ("two", "three")] == [4, 2]


def test_the_token_leaves_the_address_and_outlives_a_reload(server, page):
    page.reload()

    expect(log(page)).to_contain_text("Any question.")
    assert server.token not in page.url


def test_without_the_token_the_page_is_empty_and_asks_for_it(server, page):
    server.wait("Plain", "private")
    page.evaluate("sessionStorage.clear()")
    page.reload()

    expect(page.get_by_label("Token")).to_be_visible()
    expect(page.locator("body")).not_to_contain_text(re.compile("private|Plain"))
    page.get_by_label("Token").fill(server.token)
    page.keyboard.press("Enter")
    expect(past(page, "private")).to_be_visible()


def test_text_shows_as_it_is_written(page, script):
    rest = Gate(" and rest", first="start")
    first = Gate(calls(("count", {})))
    say(page, script(first, rest), "Worker")
    expect(log(page)).to_contain_text("script")
    first.open()

    expect(log(page)).to_contain_text("start")
    rest.open()
    expect(log(page)).to_contain_text("completed")
    assert log(page).inner_text().count("start and rest") == 1


def test_text_that_was_written_before_the_page_looked_is_not_missing(server, page, script):
    server.start("Plain", prompt := script(gate := Gate(" and rest", first="start")))
    gate.reached()
    page.reload()

    past(page, prompt).click()

    expect(log(page)).to_contain_text("start", timeout=5000)


def test_text_that_the_model_dropped_is_taken_back(page, script):
    replies = iter([stream([chunk(content="false start")], cut=True), "the answer"])
    say(page, script(lambda _: next(replies)))

    expect(log(page)).to_contain_text("the answer")
    expect(log(page)).not_to_contain_text("false start")


def test_tool_calls_and_sub_agents_show_while_they_work(page, script):
    inner = script(gate := Gate("inner answer"))
    say(page, script(calls(("note", {"text": "milk"})), calls(("Plain", {"inputs": inner})), "done"), "Worker")

    expect(log(page).get_by_text(inner, exact=True)).to_be_visible()
    page.locator("summary", has_text="milk").click()
    expect(page.get_by_text("noted milk")).to_be_visible()
    gate.open()
    expect(page.locator(".child")).to_contain_text("inner answer")


def test_the_plan_is_checked_off_as_it_goes(page, script):
    gate = Gate(plan("Gather wood", "Strike a spark", "Feed the flame", content="It burns."))
    say(page, script(plan(), plan("Gather wood"), gate), "Planner")

    expect(page.get_by_role("listitem")).to_have_text(["☑ Gather wood", "☐ Strike a spark", "☐ Feed the flame"])
    gate.open()
    expect(log(page)).to_contain_text("It burns.")
    expect(log(page)).not_to_contain_text(re.compile("☐|step_name"))


def test_past_runs_show_their_times_and_tokens_and_can_be_continued(server, page):
    runs = [server.wait("Worker", prompt, session="old") for prompt in ("one", "two")]

    expect(past(page, "two")).to_contain_text(re.compile(rf"{runs[1]['usage']['total_tokens']} tokens.*\d m?s"))
    past(page, "two").click()
    expect(log(page)).to_contain_text(re.compile("heard: one.*heard: two"))
    say(page, "three")
    expect(past(page, "three")).to_contain_text(re.compile("Worker.*completed"))
    assert len(server.project.asked("three")[0]) == 6


def test_a_reply_under_a_past_job_has_what_is_on_the_screen_as_its_history(server, page):
    server.wait("Plain", "a job without a session")
    past(page, "a job without").click()
    expect(log(page)).to_contain_text("heard: a job")

    say(page, "more")

    expect(log(page)).to_contain_text("heard: more")
    assert ("heard: a job" in log(page).inner_text()) == ("heard: a job" in str(server.project.asked("more")))


def test_a_message_shows_at_once_even_if_it_must_wait_its_turn(server, page, script):
    server.wait("Plain", "one", session="busy")
    server.start("Plain", script(Gate()), session="busy")
    past(page, "one").click()
    expect(log(page)).to_contain_text("completed")

    say(page, "in line")

    expect(log(page)).to_contain_text("in line", timeout=5000)


@pytest.mark.parametrize(("action", "end"), [("Approve", "completed"), ("Deny", "completed"), ("Cancel", "cancelled")])
def test_a_call_waits_for_a_button(server, page, script, action, end):
    say(page, script(calls(("launch", {"target": "moon"})), "done"), "Worker")
    expect(log(page)).to_contain_text(re.compile("launch.*moon", re.DOTALL))

    button(page, action).click()

    expect(log(page)).to_contain_text(end)
    expect(button(page, "Approve")).to_be_hidden()
    expect(button(page, "Cancel")).to_be_hidden()
    assert server.project.notes() == ["moon"] * (action == "Approve")


def test_an_approval_given_elsewhere_reaches_the_open_conversation(server, page, script):
    say(page, prompt := script(calls(("launch", {"target": "moon"})), "launched"), "Worker")
    expect(past(page, prompt)).to_contain_text("approval")

    server.post(f"/runs/{server.run_of(prompt)['run_id']}/approve")

    expect(past(page, prompt)).to_contain_text("completed")
    expect(log(page)).to_contain_text("launched", timeout=5000)


def test_cancel_stops_a_run(page, script):
    say(page, script(Gate()))

    button(page, "Cancel").click()

    expect(log(page)).to_contain_text("cancelled")
    say(page, "next")
    expect(log(page)).to_contain_text("heard: next")


def test_a_failure_and_a_lost_server_are_shown_and_lose_no_message(server, page, script):
    say(page, script(Raw({"error": {"message": "out of embers"}}, 400)))
    expect(log(page)).to_contain_text("out of embers")
    server.kill()

    say(page, "unsent")

    expect(page.get_by_role("alert")).not_to_be_empty()
    expect(box(page)).to_have_value("unsent")


def test_enter_pressed_twice_sends_once(server, page):
    box(page).fill("once")

    box(page).evaluate("box => { box.form.requestSubmit(); box.form.requestSubmit(); }")

    expect(log(page)).to_contain_text("heard: once")
    assert len(server.get("/runs").json) == 1


def test_the_keyboard_is_enough(server, page, script):
    script(calls(("launch", {"target": "moon"})), "launched", prompt="two\nlines")
    tab_to(page, page.get_by_label("Agent"))
    page.keyboard.press("End")
    tab_to(page, box(page))
    page.keyboard.type("two")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("lines\n")
    expect(button(page, "Approve")).to_be_visible()

    tab_to(page, button(page, "Approve"))
    page.keyboard.press("Enter")

    expect(log(page)).to_contain_text("launched")
    expect(box(page)).to_be_focused()


def test_markup_stays_text_and_hidden_characters_show_in_a_question(page, script):
    made = {**calls(("launch", {"target": f"{MARKUP}\u202e"})), "content": MARKUP}
    say(page, script(made, MARKUP, prompt=MARKUP), "Worker")
    expect(log(page)).to_contain_text("202e")

    button(page, "Approve").click()

    expect(past(page, MARKUP)).to_contain_text("completed")
    assert log(page).text_content().count(MARKUP) >= 4
    assert (page.locator("img, #made").count(), page.title()) == (0, "Prometheus")


def test_it_fits_in_light_and_dark_and_on_a_narrow_screen(server, page, script, tmp_path):
    folder, backgrounds = Path(os.environ.get("PAGE_SHOTS") or tmp_path), set()
    page.screenshot(path=folder / "empty.png")
    server.wait("Typed", script('{"embers": 3}', prompt="How is the fire?"))
    server.wait("Plain", script(Raw({"error": {"message": "no such model"}}, 404), prompt="Who stole it?"))
    done = plan("Gather wood", "Strike a spark", "Feed the flame", content="It burns.")
    say(page, script(plan(), done, prompt="Light a fire."), "Planner")
    expect(past(page, "Light a fire.")).to_contain_text("completed")
    page.screenshot(path=folder / "plan.png")
    inner = script("Dry, with a light wind from the west.", prompt="What is the weather?")
    work = {**calls(("note", {"text": "long" * 60}), ("Plain", {"inputs": inner})), "content": "I'll check first."}
    say(page, script(work, calls(("launch", {"target": "the lantern"})), prompt="Launch it if it is dry."), "Worker")
    expect(past(page, "Launch it")).to_contain_text("approval")

    for name, scheme, width in (("light", "light", 1200), ("dark", "dark", 1200), ("narrow", "light", 360)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 740})
        page.screenshot(path=folder / f"{name}.png")
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        for part in (page.locator("html"), log(page)):
            assert part.evaluate("part => part.scrollWidth <= part.clientWidth")
        expect(button(page, "Send")).to_be_in_viewport(ratio=1)

    assert len(backgrounds) == 2
