"""The page, in headless Chromium. Screenshots go to the folder that PAGE_SHOTS names, if it is set."""

import inspect
import json
import os
import re
import shutil
from pathlib import Path

import pytest
import test_llama
from playwright.sync_api import expect, sync_playwright

from support import DEAD_URL, Raw, calls, chunk, stream, until
from support.served_project import Gate, Project
from support.stored_journals import install_busy_journal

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
ANSWER = """# Fire

It needs **fuel**, *air* and `heat`, says [the guide](https://example.invalid/fire_(craft)).
Keep snake_case_names, __init__.py and 2 * 3 * 4.

1. Gather
   - birch
   - pine
2. Light

| Wood | Hours |
|---|--:|
| Oak | 3 |

> Never leave it.

```sh
echo "**hot**" | tee <log>
```
"""
expect.set_options(timeout=15_000)
llama_url = test_llama.url


@pytest.fixture(scope="module")
def browser():
    assert shutil.which("chromium"), "chromium is not on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path) as project:
        tools = ["run_command", "read_file", "edit_file"]
        project.agent("Shell", tools=tools, needs_approval=["run_command", "edit_file"])
        yield project


@pytest.fixture
def server(project):
    return project.serve()


@pytest.fixture
def script(project):
    return project.script


@pytest.fixture
def tab(browser):
    """An empty tab. Its page must throw nothing, break no policy and load nothing from elsewhere."""
    faults = []
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(viewport={"width": 1200, "height": 800}, permissions=permissions) as context:
        tab = context.new_page()
        tab.on("pageerror", lambda error: faults.append(error))
        tab.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        tab.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
        yield tab
    assert faults == []


@pytest.fixture
def page(tab, server):
    return enter(tab, server)


def enter(tab, server, chat=""):
    """Open the page by its link."""
    tab.goto(f"{server.url}/#token={server.token}&chat={chat}")
    expect(button(tab, "Send")).to_be_enabled()
    return tab


def log(page):
    return page.get_by_role("log")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def conversations(page):
    return page.get_by_role("navigation", name="Conversations")


def rows(page):
    return conversations(page).get_by_role("link")


def row(page, title):
    return rows(page).filter(has=page.get_by_text(title, exact=True))


def card(page):
    return page.get_by_role("group", name="Approval")


def box(page):
    return page.get_by_label("Message")


def agent_menu(page):
    return page.get_by_label("Agent", exact=True)


def say(page, prompt, agent=None):
    if agent:
        agent_menu(page).select_option(agent)
    expect(box(page)).to_have_value("")
    box(page).fill(prompt)
    box(page).press("Enter")


def launch(target):
    return calls(("launch", {"target": target}))


def command(line):
    return calls(("run_command", {"command": line}))


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def plan(*checked, content=""):
    names = ["Gather wood", "Strike a spark", "Feed the flame"]
    return json.dumps({"content": content, "plan": [{"step_name": n, "checked": n in checked} for n in names]})


def tab_to(page, target):
    """Reach `target` with the Tab key, in fewer stops than a list of runs would take."""
    for _ in range(15):
        page.keyboard.press("Shift+Tab")
        if target.and_(page.locator(":focus")).count():
            return
    raise AssertionError("the keyboard can't reach it")


# -- The token and the address


def test_the_page_tells_a_missing_token_from_a_wrong_one_and_then_opens_the_link(tab, server):
    run_id = server.wait("Plain", "private")["run_id"]

    tab.goto(f"{server.url}/#chat={run_id}")
    expect(tab.get_by_text("This server needs its token")).to_be_visible()
    expect(tab.get_by_text("The server's token is in")).to_be_visible()
    expect(tab.locator("body")).not_to_contain_text("Authorization")
    expect(tab.locator("body")).not_to_contain_text(re.compile("private|Plain"))

    tab.keyboard.type("wröng 火\n")
    expect(tab.get_by_text("That token is wrong")).to_be_visible()

    tab.get_by_label("Token").fill(server.token)
    tab.keyboard.press("Enter")
    expect(log(tab)).to_contain_text("heard: private")


def test_a_reload_keeps_the_conversation_the_agent_and_the_draft(server, page):
    say(page, "one", "Worker")
    expect(log(page)).to_contain_text("heard: one")
    box(page).fill("half a thought")

    page.reload()

    expect(log(page)).to_contain_text("heard: one")
    expect(agent_menu(page)).to_have_value("Worker")
    expect(box(page)).to_have_value("half a thought")
    assert server.token not in page.url


def test_it_works_below_a_path_prefix(tab, server):
    paths = []

    def relay(route):
        paths.append(route.request.url.removeprefix(server.url))
        route.continue_(url=route.request.url.replace("/team/", "/"))

    tab.route("**/*", relay)
    tab.goto(f"{server.url}/team/#token={server.token}")
    expect(button(tab, "Send")).to_be_enabled()

    say(tab, "one")

    expect(log(tab)).to_contain_text("heard: one")
    assert [path for path in paths if not path.startswith("/team/")] == []
    assert tab.url.startswith(f"{server.url}/team/#chat=")


# -- Conversations


def test_a_conversation_keeps_its_history_until_a_new_chat(project, page):
    agent_menu(page).select_option("Plain")
    for prompt in ("one", "two"):
        say(page, prompt)
        expect(log(page)).to_contain_text(f"heard: {prompt}")
    button(page, "New chat").click()
    say(page, "three")

    expect(log(page)).to_contain_text("heard: three")
    expect(log(page)).not_to_contain_text("heard: two")
    expect(rows(page)).to_contain_text(["three", "one"])
    assert [len(project.asked(prompt)[0]) for prompt in ("two", "three")] == [4, 2]
    page.go_back()
    expect(log(page)).to_contain_text("heard: two")


def test_a_link_to_an_earlier_message_shows_the_whole_conversation(tab, server):
    first, _ = [server.wait("Worker", prompt, session="old") for prompt in ("one", "two")]
    page = enter(tab, server, chat=first["run_id"])
    expect(page).to_have_url(re.compile("#chat=old$"))

    say(page, "three")

    expect(log(page)).to_contain_text(re.compile("heard: one.*heard: two.*heard: three"))
    expect(rows(page)).to_have_text([re.compile("one.*Completed.*Worker")])


def test_a_reply_to_a_job_from_elsewhere_continues_that_job(tab, server, project):
    server.wait("Plain", "by curl")
    page = enter(tab, server)
    row(page, "by curl").click()
    expect(log(page)).to_contain_text("heard: by curl")

    say(page, "more")

    expect(log(page)).to_contain_text(re.compile("heard: by curl.*heard: more"))
    assert "heard: by curl" in str(project.asked("more"))


def test_a_message_goes_to_the_conversation_on_screen_while_another_loads(tab, server):
    slow = server.wait("Plain", "slow", session="slow")["run_id"]
    server.wait("Worker", "quick", session="quick")
    held = []
    tab.route(re.compile(f"session=slow|{slow}"), lambda route: held.append(route))
    page = enter(tab, server)
    with page.expect_request(re.compile("session=slow")):
        row(page, "slow").click()
    row(page, "quick").click()
    expect(log(page)).to_contain_text("heard: quick")
    with page.expect_response(re.compile("session=slow")):
        held[0].continue_()

    say(page, "for the quick one")

    expect(log(page)).to_contain_text("heard: for the quick one")
    expect(log(page)).not_to_contain_text("slow")
    sent = server.run_of("for the quick one")
    assert (sent["session"], sent["agent"]) == ("quick", "Worker")


def test_new_messages_and_cards_come_into_view(page, script):
    say(page, script("line\n\n" * 60 + "the end"), "Worker")
    expect(page.get_by_text("the end")).to_be_in_viewport()
    log(page).evaluate("log => log.scrollTop = 0")

    say(page, script(gate := Gate(launch("moon")), prompt="launch it"))
    expect(log(page).get_by_text("launch it")).to_be_in_viewport()
    log(page).evaluate("log => log.scrollTop = 0")
    gate.open()

    expect(button(page, "Approve")).to_be_in_viewport(ratio=1)


def test_a_message_that_must_wait_its_turn_shows_and_says_so(tab, server, script):
    server.start("Plain", script(gate := Gate()), session="busy")
    page = enter(tab, server, chat="busy")
    expect(log(page)).to_contain_text("Waiting for the model")

    say(page, "in line")

    expect(log(page)).to_contain_text("in lineWaiting for its turn")
    gate.open()
    expect(log(page)).to_contain_text("heard: in line")


def test_enter_pressed_twice_sends_once(server, page):
    agent_menu(page).select_option("Plain")
    box(page).fill("once")

    box(page).evaluate("box => { box.form.requestSubmit(); box.form.requestSubmit(); }")

    expect(log(page)).to_contain_text("heard: once")
    assert len(server.get("/runs").json) == 1


def test_the_runs_of_an_old_journal_show(tab, project):
    install_busy_journal(1, project.path)
    server = project.serve()
    finished = server.get("/runs?status=completed").json
    page = enter(tab, server)

    for run in finished:
        page.evaluate("id => location.hash = `chat=${id}`", run["run_id"])
        expect(log(page)).to_contain_text(re.compile(f"{re.escape(run['prompt'])}.*Completed", re.DOTALL))

    assert finished


# -- Work in progress


def test_text_shows_once_as_it_is_written_even_across_a_reload(page, script):
    say(page, script(calls(("count", {})), rest := Gate(" and rest", first="start")), "Worker")
    expect(log(page)).to_contain_text("start")

    page.reload()

    expect(log(page)).to_contain_text("start")
    rest.open()
    expect(log(page)).to_contain_text("Completed")
    assert log(page).inner_text().count("start") == 1


def test_text_that_the_model_dropped_is_taken_back(page, script):
    replies = iter([stream([chunk(content="false start")], cut=True), "the answer"])
    say(page, script(lambda _: next(replies)), "Plain")

    expect(log(page)).to_contain_text("the answer")
    expect(log(page)).not_to_contain_text("false start")


def test_tool_calls_and_sub_agents_show_while_they_work(page, script):
    inner = script(gate := Gate("inner answer"))
    say(page, script(calls(("note", {"text": "milk"})), calls(("Plain", {"inputs": inner})), "done"), "Worker")

    expect(page.locator(".child")).to_contain_text(inner)
    page.locator("summary", has_text="milk").click()
    expect(page.get_by_text("noted milk")).to_be_visible()
    expect(log(page)).to_contain_text("Waiting for the model")
    gate.open()
    expect(page.locator(".child")).to_contain_text("inner answer")


def test_the_plan_is_checked_off_as_it_goes(page, script):
    gate = Gate(plan("Gather wood", "Strike a spark", "Feed the flame", content="It burns."))
    say(page, script(plan(), plan("Gather wood"), gate), "Planner")

    expect(page.get_by_role("listitem")).to_have_text(["☑ Gather wood", "☐ Strike a spark", "☐ Feed the flame"])
    gate.open()
    expect(log(page)).to_contain_text("It burns.")
    expect(log(page)).not_to_contain_text(re.compile("☐|step_name"))


def test_the_answer_is_finished_after_a_restart_of_the_server(project, server, page, script):
    replies = iter([gate := Gate("", first="false start"), lambda _: "the whole answer"])
    say(page, script(lambda request: next(replies)(request)), "Plain")
    expect(log(page)).to_contain_text("false start")

    server.kill()
    expect(page.get_by_role("alert")).to_contain_text("can't be reached")
    gate.open()
    project.serve("--port", server.port)

    expect(log(page)).to_contain_text(re.compile("the whole answer.*Completed"))
    expect(log(page)).not_to_contain_text("false start")
    expect(page.locator("#problem")).to_be_empty()


def test_a_message_that_could_not_be_sent_is_kept(server, page):
    server.kill()

    say(page, "unsent")

    expect(page.get_by_role("alert")).to_have_text("The server can't be reached.")
    expect(box(page)).to_have_value("unsent")


def test_a_held_job_says_why_it_waits_and_can_be_cancelled(tab, project):
    project.agent("Unreachable", base_url=DEAD_URL, params={"max_retries": 0})
    page = enter(tab, project.serve())

    say(page, "Hello", "Unreachable")

    expect(log(page)).to_contain_text(re.compile(f"Held: .*{DEAD_URL}"))
    button(page, "Cancel run").click()
    expect(page.locator(".stopped")).to_contain_text("Cancelled")


def test_stopping_short_looks_like_it_and_the_message_can_be_retried(page, script):
    failure = Raw({"error": {"message": "out of embers"}}, 400)
    replies = iter([failure, {"content": "half an", "finish": "length"}, "lit"])
    say(page, script(lambda _: next(replies)), "Plain")
    expect(page.locator(".stopped")).to_contain_text(re.compile("Failed.*out of embers"))

    button(page, "Retry").click()
    expect(page.locator(".stopped").last).to_contain_text("Cut off")
    button(page, "Retry").click()

    expect(log(page)).to_contain_text(re.compile("lit.*Completed"))
    expect(button(page, "Retry")).to_be_hidden()


def test_a_real_model_streams_a_run_with_a_tool(tab, project, llama_url):
    source = "from typing import Literal\nfrom prometheus import tool\n@tool\n"
    source += inspect.getsource(test_llama.get_weather)
    (project.path / "mcp_servers/weather_tools.py").write_text(source)
    project.agent("Forecaster", prompt="", tools=["weather_tools"], params=test_llama.SETTINGS, max_turns=4)
    page = enter(tab, project.serve(OPENAI_BASE_URL=llama_url))

    say(page, test_llama.WEATHER, "Forecaster")

    page.wait_for_function("() => document.body.innerText.includes('Writing…')", timeout=120_000)  # on every frame
    expect(log(page)).to_contain_text("Completed", timeout=120_000)
    expect(page.locator("summary")).to_contain_text(re.compile("✓get_weather.*Paris"))
    expect(page.locator(".answer").last).to_contain_text("23")


# -- Approvals


def test_a_double_click_approves_only_the_call_on_screen(project, page, script):
    say(page, script(launch("moon"), launch("mars"), "done"), "Worker")
    button(page, "Approve").dblclick(delay=80)
    expect(card(page)).to_contain_text("mars")

    button(page, "Approve").hover()
    expect(button(page, "Approve")).to_be_enabled()
    page.mouse.down(click_count=2)  # the second click, however late it comes
    page.mouse.up(click_count=2)
    button(page, "Deny").click()

    expect(log(page)).to_contain_text("Completed")
    assert project.notes() == ["moon"]


def test_a_denied_call_keeps_its_arguments_and_the_model_gets_the_reason(project, page, script):
    say(page, prompt := script(command("rm -r wood"), calls(("run_command", {"line": "ls"})), "done"), "Shell")

    page.get_by_label("Reason").fill("We need it.")
    button(page, "Deny").click()

    expect(page.locator("summary")).to_contain_text([re.compile("✗.*rm -r wood.*denied"), re.compile('✗.*"line":"ls"')])
    assert "We need it." in str(project.asked(prompt)[-1])


def test_a_command_shows_as_the_shell_gets_it_and_fails_if_it_exits_with_1(page, script):
    line = 'echo "a\\b"\nexit 1'
    say(page, script(command(line), "done"), "Shell")
    assert card(page).locator("pre").text_content() == line

    button(page, "Approve").click()

    expect(log(page).get_by_role("img", name="Failed")).to_be_visible()
    page.locator("summary").click()
    expect(page.get_by_text("exit code 1")).to_be_visible()


def test_an_edit_shows_as_a_diff_and_can_be_cancelled(project, page, script):
    (project.path / "fire.txt").write_text("cold\n")
    edit = calls(("edit_file", {"path": "fire.txt", "old": "cold", "new": "warm"}))
    say(page, script(calls(("read_file", {"path": "fire.txt"})), edit), "Shell")
    expect(card(page)).to_contain_text(re.compile(r"fire\.txt.*-cold\+warm"))

    button(page, "Cancel run").click()

    expect(page.locator(".stopped")).to_contain_text("Cancelled")
    expect(card(page)).to_be_hidden()
    assert (project.path / "fire.txt").read_text() == "cold\n"


def test_an_approval_given_elsewhere_makes_way_for_the_next(server, page, script):
    say(page, prompt := script(launch("moon"), launch("mars")), "Worker")
    expect(button(page, "Approve")).to_be_enabled()

    server.post(f"/runs/{server.run_of(prompt)['run_id']}/approve")

    expect(card(page)).to_have_text([re.compile("mars")])


def test_a_sub_agents_call_is_approved_in_place(tab, project, script):
    project.agent("Boss", tools=["Worker"])
    page = enter(tab, project.serve())
    say(page, script(calls(("Worker", {"inputs": script(launch("moon"), "launched")})), "done"), "Boss")
    expect(card(page)).to_contain_text("Allow Worker to use launch?")

    button(page, "Approve").click()

    expect(log(page)).to_contain_text(re.compile("launched.*done.*Completed"))
    assert project.notes() == ["moon"]


# -- Finding work


def test_any_of_300_runs_can_be_found_and_the_list_keeps_its_place(tab, server, script):
    server.wait("Worker", script(launch("moon"), prompt="the oldest"))
    for number in range(300):
        last = server.start("Plain", f"job {number}.")
    server.ended(last)
    page = enter(tab, server)
    expect(page.get_by_role("navigation", name="Waiting for approval")).to_contain_text("the oldest")
    expect(page).to_have_title("(1) Prometheus")

    tab_to(page, rows(page))
    until(lambda: page.keyboard.press("End") or row(page, "the oldest").count())
    row(page, "job 150.").scroll_into_view_if_needed()
    place = row(page, "job 150.").bounding_box()
    server.wait("Plain", "the newest")
    expect(rows(page).first).to_contain_text("the newest")
    assert row(page, "job 150.").bounding_box() == pytest.approx(place, abs=1)

    page.get_by_label("Search").fill("JOB 7.")
    expect(rows(page)).to_have_text([re.compile(r"job 7\.")])
    page.get_by_label("Filter by agent").select_option("Worker")
    expect(conversations(page)).to_have_text("Nothing matches.")
    page.get_by_label("Search").fill("")
    page.get_by_label("Filter by status").select_option("Needs approval")
    expect(rows(page)).to_have_text([re.compile("the oldest")])


def test_the_keyboard_is_enough(page, script):
    script(launch("moon"), "launched", prompt="two\nlines")
    tab_to(page, agent_menu(page))
    page.keyboard.press("End")
    tab_to(page, box(page))
    page.keyboard.type("two")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("lines\n")
    expect(button(page, "Approve")).to_be_enabled()

    tab_to(page, button(page, "Approve"))
    page.keyboard.press("Enter")

    expect(log(page)).to_contain_text("launched")
    expect(box(page)).to_be_focused()


# -- Reading


def test_markdown_is_rendered_and_can_be_copied(page, script):
    say(page, script(ANSWER), "Plain")
    expect(log(page)).to_contain_text("Completed")

    answer = page.locator(".answer")
    expected = {
        "h2": ["Fire"],
        "strong": ["fuel"],
        "em": ["air"],
        "code": ["heat"],
        "ol > li > ul > li": ["birch", "pine"],
        "td": ["Oak", "3"],
        "blockquote": ["Never leave it."],
        "a[href='https://example.invalid/fire_(craft)']": ["the guide"],
    }
    assert {selector: answer.locator(selector).all_text_contents() for selector in expected} == expected
    button(page, "Copy code").click()
    assert clipboard(page) == 'echo "**hot**" | tee <log>'
    page.evaluate("window.read = navigator.clipboard; delete Navigator.prototype.clipboard")  # as over plain HTTP
    button(page, "Copy answer").click()
    assert page.evaluate("read.readText()") == ANSWER


def test_hostile_markdown_runs_nothing_fetches_nothing_and_does_not_hang(page, script):
    attacks = [
        MARKUP,
        "<script>document.title = 1</script>",
        "[a](javascript:document.title=1) [b](data:text/html,x) [c](//example.invalid) [d](runs)",
        '[e](https://example.invalid/"onfocus="document.title=1)',
        "![f](https://example.invalid/leak.png)",
        f"| {MARKUP} |\n|-|\n| `{MARKUP}` |",
        *(piece * 5000 for piece in (">", "- ", "*a ", "_a ", "[", "[a](", "` ``", " ", "|", "**a *b ")),
        f"```{MARKUP}\nthe end",
    ]

    say(page, script("\n\n".join(attacks)), "Plain")

    expect(log(page)).to_contain_text("Completed")
    expect(page.locator(".answer pre")).to_have_text("the end")
    links = log(page).locator("a").evaluate_all("links => links.map(link => [link.origin, link.rel])")
    assert links == [["https://example.invalid", "noopener noreferrer"]] * 2
    assert log(page).locator("img, script, #made, [onfocus]").count() == 0
    assert page.title() == "Prometheus"


def test_markup_stays_text_and_an_approval_hides_nothing(page, script):
    say(page, script(launch(f"{MARKUP}\u202e{' ' * 500}x"), MARKUP, prompt=MARKUP), "Worker")
    expect(card(page)).to_contain_text(MARKUP + r"\u{202e}<500 spaces>x")

    button(page, "Approve").click()

    expect(row(page, MARKUP)).to_contain_text("Completed")
    assert page.locator("img, #made").count() == 0


def test_a_typed_answer_shows_as_fields_with_its_tokens_and_cost(tab, project, script):
    page = enter(tab, project.serve("--prices", "input=2,output=8"))
    usage = {"prompt_tokens": 1000, "completion_tokens": 500}

    say(page, script({"content": '{"embers": 12345678901234567891}', "usage": usage}), "Typed")

    expect(page.get_by_role("term")).to_have_text("embers")
    expect(page.get_by_role("definition")).to_have_text("12345678901234567891")
    expect(log(page)).to_contain_text("1,500 tokens · $0.0060")


def test_it_fits_in_light_and_dark_and_on_a_narrow_screen(server, page, script, tmp_path):
    folder = Path(os.environ.get("PAGE_SHOTS") or tmp_path)
    server.wait("Typed", script('{"embers": 3}', prompt="How is the fire?"))
    server.wait("Plain", script(Raw({"error": {"message": "no such model"}}, 404), prompt="Who stole it?"))
    say(page, script(ANSWER, prompt="How do I light a fire?"), "Worker")
    inner = script("Dry, with a light wind from the west.", prompt="What is the weather?")
    work = {**calls(("note", {"text": "long" * 60}), ("Plain", {"inputs": inner})), "content": "I'll check first."}
    say(page, script(work, launch("the lantern"), prompt="Launch it if it is dry."))
    expect(button(page, "Approve")).to_be_enabled()
    backgrounds = set()

    for name, scheme, width in (("light", "light", 1200), ("dark", "dark", 1200), ("narrow", "light", 360)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 740})
        page.screenshot(path=folder / f"{name}.png")
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        for part in (page.locator("html"), log(page)):
            assert part.evaluate("part => part.scrollWidth <= part.clientWidth")
        expect(button(page, "Send")).to_be_in_viewport(ratio=1)
        expect(button(page, "Approve")).to_be_in_viewport(ratio=1)

    assert len(backgrounds) == 2
    button(page, "☰ 1 waiting").click()
    row(page, "Who stole it?").click()
    expect(log(page).get_by_text("answered 404: no such model")).to_be_in_viewport()
