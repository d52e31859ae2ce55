"""The page, in a real browser."""

import asyncio
import re
import runpy
from pathlib import Path

import pytest

from sekisho import Agent, Approve, Budget, Content, Context, File, Harness, SekishoError, tool
from sekisho.cli.page import render
from sekisho.context import Summarize, Window
from sekisho.models.errors import ModelError
from sekisho.sandbox import Python
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Call, Reply, Usage
from tests.cli.page.samples import HOSTILE, figures, look, pay, settled, titles, top_of

CONTROLS = "\x1b[2J\u202egnp.exe\0"


@pytest.fixture(scope="module")
def showcase():
    if not Python().guards()[0].in_force:
        pytest.skip("this host has no sandbox")
    return runpy.run_path(Path(__file__).parents[3] / "docs/images/make_run.py")["run"]()


def test_a_run_shows_its_code_chart_agents_verdict_and_cost(show, showcase):
    tab = show(showcase.transcript)
    assert figures(tab)["Cost"] == f"${showcase.usage.usd:.4f}"
    assert figures(tab)["Tokens in"] == f"{showcase.usage.input_tokens:,}"
    assert "spend.plot.bar" in tab.inner_text("#call1") and "Monthly average: 40000" in tab.inner_text("#call1")
    assert tab.locator("#call1 img").evaluate("image => image.naturalWidth") > 100
    assert tab.inner_text("#call1 .call .title") == "travel_spend"
    assert tab.inner_text(".tree > li > ul b") == "policy" and tab.inner_text(".agent .call .title") == "search_rules"
    assert tab.inner_text(".task") == "How large may a quarter's travel budget be?"
    assert tab.inner_text(".ruling").split("\n") == ["denied", "within_limit", "Amounts over ¥100,000 need a director."]


@pytest.mark.parametrize("width", [340, 800])
def test_nothing_sticks_out_sideways(show, showcase, width):
    tab = show(showcase.transcript, width)
    tab.click("#fold")
    assert tab.locator("details:not([open])").count() == 0
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_it_reads_without_javascript(show, showcase):
    tab = show(showcase.transcript, java_script_enabled=False)
    tab.click("#step1 > summary")
    assert "Compute, never guess." in tab.inner_text("#step1") and tab.is_hidden(".controls")


def test_the_chart_is_to_scale_and_leads_to_its_steps(show):
    lines = [Reply(calls=(call("look", key="a"),), usage=Usage(1, tokens, 5)) for tokens in (500, 1000)]
    tab = show(
        Agent(ScriptedModel(*lines, Reply("Done.", usage=Usage(1, 2000, 5))), tools=[look]).run("Go.").transcript
    )
    filled = """([x, y]) => [...document.querySelectorAll("path")].some(p => p.isPointInFill(new DOMPoint(x, y)))"""
    for place, tokens in enumerate((500, 1000, 2000)):
        assert tab.evaluate(filled, [place + 0.5, 2000 - tokens + 1])
        assert not tab.evaluate(filled, [place + 0.5, 2000 - tokens - 1])
    box = tab.locator(".plot").bounding_box()
    tab.mouse.move(box["x"] + box["width"] / 4, box["y"] + 20)
    assert tab.inner_text(".readout") == "Step 2, agent: 1,000 tokens"
    assert sum(int(text) for text in tab.locator(".legend b").all_inner_texts()) == 1000
    tab.mouse.down()
    tab.mouse.up()
    assert "Check it." in tab.inner_text("#step2")


def test_hostile_text_stays_text_everywhere(show):
    text = HOSTILE + CONTROLS

    @tool(evaluation=text, language=HOSTILE)
    def echo(value: str, ctx: Context) -> Content:
        """Echo."""
        ctx.state[text] = text
        return Content(text, (File(f"{HOSTILE}.png", b"x"), File(f"{HOSTILE}.svg", HOSTILE.encode())))

    class Refuse(Harness):
        def before_tool(self, call, ctx):
            if call.name == "pay":
                ctx.deny(text)

    calls = [call("echo", value=text), call("code", value=text), call("pay", amount=1), call(text, **{text: text})]
    reply = Reply(text, (*calls, Call(HOSTILE, "look", malformed=text)), reasoning=text)
    tools = [echo, echo.replace(name="code", language="python"), pay, look]
    model = ScriptedModel(reply, text, name=text)
    agent = Agent(model, name=text, instructions=text, tools=tools, harness=[Refuse()])
    tab = show(agent.run(text, run_id=HOSTILE).transcript, width=400)
    tab.click("#fold")
    tab.press(".plot", "End")
    tab.dispatch_event(".plot", "pointerleave")  # As a scroll can cause at any moment.
    spelled = HOSTILE + r"\x1b[2J\u202egnp.exe\x00"
    for place in ("h1", ".ending", ".tree b", ".reason", ".readout", "#call1 pre", "#call2 pre", "#step1", ".ruling"):
        assert spelled in tab.locator(place).first.text_content(), place
    assert not set("\x1b\u202e\0") & set(tab.content())
    assert tab.evaluate("[window.broken, document.scripts.length]") == [None, 1]
    assert tab.locator("[onerror]").count() == 0 and tab.locator("img").count() == 2
    assert tab.locator("a.file").first.get_attribute("href").startswith("data:application/octet-stream;")
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_thousand_steps_can_be_filtered_and_jumped_through(show):
    lines = [call("pay", amount=5000) if n == 700 else call("look", key=f"key-{n}.") for n in range(1, 1000)]
    agent = Agent(
        ScriptedModel(*lines, "Done."), tools=[look, pay], budget=Budget(steps=1000), context=[Window(messages=60)]
    )
    transcript = agent.run("Go.").transcript
    assert len(render(transcript)) < 3_000_000
    tab = show(transcript)
    assert figures(tab)["Steps"] == "1,000" and tab.locator("path").count() == 5
    tab.fill("input", "KEY-987.")
    assert titles(tab) == ["look"] and settled(tab).inner_text("#call987 .origin").strip() == "Step 987"
    assert tab.inner_text(".verdicts small") == "by limit · step 700"
    tab.click(".verdicts a")  # Its row is both filtered out and folded away.
    assert 0 < top_of(tab, ".ruling") < 700 and tab.input_value("input") == ""
    tab.click("#problems")
    assert titles(tab) == ["pay"] and settled(tab).is_visible(".ruling")
    tab.fill("input", "nonesuch")
    assert tab.is_visible("#nothing")
    for key in ("End", "ArrowLeft", "Enter"):
        tab.press(".plot", key)
    assert settled(tab).is_visible("#step999 > .body")


def test_a_pause_is_shown_and_is_not_counted_as_time(show):
    agent = Agent(ScriptedModel(call("pay", amount=500), "Done."), tools=[pay])
    paused = agent.run("Pay.")
    waiting = paused.pending[0].id
    assert show(paused.transcript).inner_text(".ending") == f"paused\npay {waiting}: A large sum."
    resumed = agent.resume(paused.run_id, {waiting: Approve()}).transcript[len(paused.transcript) :]
    tab = show([*paused.transcript, *(entry.replace(time=entry.time + 86_400) for entry in resumed)])
    assert tab.locator(".ruling .badge").all_inner_texts() == ["approval", "approved"]
    assert " h " not in figures(tab)["Time"] and "Paid." in tab.inner_text("#call1-2")


def test_only_the_last_run_of_a_thread_is_shown_with_its_summary(show):
    model = ScriptedModel("word " * 400, "Second answer.")
    agent = Agent(model, context=[Summarize(tokens=200, model=ScriptedModel("In short."))])
    agent.run("First question.", thread="t")
    tab = show(agent.run("Second question.", thread="t").transcript)
    assert titles(tab) == ["Prompt", "Step 1 (summary)", "Summary", "Step 2", "Answer"]
    assert "First question" not in tab.content() and "turn 2" in tab.inner_text(".facts")


@pytest.mark.parametrize(
    ("error", "status"), [(ModelError("Down."), "failed"), (asyncio.CancelledError(), "cancelled")]
)
def test_a_run_that_was_cut_short(show, error, status):
    entries = []
    with pytest.raises(type(error)):
        Agent(ScriptedModel(error), observers=[lambda _, entry: entries.append(entry)]).run("Go.")
    assert show(entries).inner_text(".ending .badge") == status


def test_a_transcript_that_stops_anywhere_has_a_page(showcase):
    for end in range(1, len(showcase.transcript)):
        assert "its process died" in render(showcase.transcript[:end])
    with pytest.raises(SekishoError, match="no run"):
        render([])


@pytest.fixture(scope="module")
def long_run():
    @tool(effect="read")
    def dump() -> str:
        """Fetch everything."""
        return "word " * 8000

    special = {20: call("dump"), 50: call("pay", amount=5000), 60: call("pay"), 70: call("pay")}
    lines = [special.get(n) or call("look", key=f"key-{n}.") for n in range(1, 100)]
    lines[9] = call("look", key="0 failed")
    return Agent(ScriptedModel(*lines, "Done."), tools=[look, pay, dump]).run("Go.").transcript


def test_a_jump_in_the_context_names_its_result_and_back_returns_from_it(show, long_run):
    tab = show(long_run)
    assert re.fullmatch(r"Step 21: \+[\d,]+ tokens, after the result of dump", tab.inner_text(".jumps"))
    assert tab.text_content("#call20 .size") == "40,000 chars"
    tab.fill("input", "key-5")
    filtered = titles(tab)
    tab.click(".jumps a")
    assert 0 < top_of(tab, "#call20") < 700 and tab.evaluate("document.activeElement.parentElement.id") == "call20"
    tab.evaluate("scrollBy(0, 900)")
    before = top_of(tab, "#step30")
    tab.click(".verdicts a")
    assert 0 < top_of(tab, ".ruling") < 700
    tab.go_back()
    assert top_of(tab, "#step30") == pytest.approx(before, abs=2)
    tab.go_back()
    assert top_of(tab, "header") > 0 and titles(tab) == filtered


def test_an_image_counts_in_a_jump_and_in_a_calls_size(show):
    @tool(effect="read")
    def photo() -> Content:
        """Take a photo."""
        return Content("Here.", (File("a.png", b"x"),))

    agent = Agent(ScriptedModel([call("look", key="a"), call("photo")], "Done."), tools=[look, photo])
    tab = show(agent.run("Go.").transcript)
    assert tab.inner_text(".jumps").endswith("the result of photo and 1 smaller one")
    assert tab.inner_text("#call2 .size") == "5 chars + 1 image"


def test_the_headers_problems_are_links_to_just_those_calls(show, long_run):
    tab = show(long_run)
    for text, ids in (("1 refused", ["call50"]), ("2 failed", ["call60", "call70"])):
        tab.click(f".figures >> text={text}")
        assert tab.eval_on_selector_all("details:not([hidden])", "all => all.map(each => each.id)") == ids
        assert 0 < top_of(tab, f"#{ids[0]}") < 200
        tab.fill("input", text.split()[1])
        assert all(settled(tab).is_visible(f"#{each}") for each in ids)


def test_the_reader_keeps_their_place(show, long_run):
    tab = show(long_run)
    tab.evaluate("document.querySelector('#call80').scrollIntoView()")
    tab.evaluate("offset => scrollBy(0, offset)", top_of(tab, "#call80") - 45)
    place = pytest.approx(top_of(tab, "#call80"), abs=2)

    def press(selector):  # Playwright's own click may scroll first.
        box = settled(tab).locator(selector).bounding_box()
        tab.mouse.click(box["x"] + 9, box["y"] + 9)

    for buttons in (["#fold"], ["#fold"], ["#problems", "#problems"]):
        for button in buttons:
            press(button)
        assert top_of(tab, "#call80") == place
    press("input")
    tab.keyboard.type("key-33.")
    press("#call33 > summary")
    found = pytest.approx(top_of(tab, "#call33"), abs=2)
    press("input")
    tab.keyboard.press("Control+a")
    tab.keyboard.press("Delete")
    assert top_of(tab, "#call33") == found
    tab.reload()
    assert top_of(tab, "#call33") == found and tab.is_visible("#call33 pre >> nth=0")


@pytest.mark.parametrize("width", [340, 1280])
def test_focus_is_never_under_the_sticky_bar(show, long_run, width):
    tab = show(long_run, width)
    tab.focus("#call60 > summary")
    for _ in range(30):
        tab.keyboard.press("Shift+Tab")
        assert tab.evaluate("document.activeElement.getBoundingClientRect().top >= barBottom()")


def test_the_sidebar_is_one_key_away_and_fits_a_short_window(show, long_run):
    tab = show(long_run)
    tab.set_viewport_size({"width": 1280, "height": 300})
    for key in ("Tab", "Enter", "Tab"):
        tab.keyboard.press(key)
    assert tab.evaluate("document.activeElement.textContent") == "Skip to the timeline"
    tab.evaluate("scrollTo(0, 2000)")
    tab.focus("aside tr:last-child a")
    assert 0 < top_of(tab, "aside tr:last-child a") < 290 and tab.evaluate("scrollY") == 2000


def test_the_chart_can_be_used_by_touch(show, long_run):
    tab = show(long_run, 400, has_touch=True)
    tab.locator(".plot").scroll_into_view_if_needed()
    box, touch = settled(tab).locator(".plot").bounding_box(), tab.context.new_cdp_session(tab)
    for kind, shares in (("touchStart", [0.805]), ("touchMove", [0.5]), ("touchMove", [0.205]), ("touchEnd", [])):
        points = [{"x": box["x"] + box["width"] * share, "y": box["y"] + 50} for share in shares]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    tab.wait_for_selector(".readout >> text=Step 21,")
    assert "result of dump" in tab.inner_text(".jumps")
    tab.touchscreen.tap(box["x"] + box["width"] * 0.405, box["y"] + 50)
    tab.wait_for_selector(".readout >> text=Step 41,")
    assert "#" not in tab.url and tab.locator(".plot").bounding_box() == box
    tab.tap("a.open")
    assert 0 < top_of(tab, "#step41") < 700 and tab.is_visible("#step41 > .body")
