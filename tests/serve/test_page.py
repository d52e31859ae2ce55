"""The page in Chromium, on the command and on the example's support desk."""

import contextlib
import sqlite3
import subprocess
import sys

import pytest

from tests.cli.page.conftest import browser  # noqa: F401
from tests.distributed.conftest import listening
from tests.journal.servers import free_port, wait_until
from tests.serve.processes import PAY_FROM_CODE, ROOT, TOKEN, environment
from tests.serve.shop import do

HOSTILE = """</p><img src=x onerror="window.broken=1"><script>window.broken=1</script>"""
PHONE = {"viewport": {"width": 360, "height": 700}}


@pytest.fixture
def sign_in(browser):  # noqa: F811
    """A function that gives a signed-in tab. None may raise an error, reach elsewhere or put its token in a URL."""
    troubles = []

    def opened(url, token, **options):
        tab = tabs.enter_context(browser.new_page(**options))
        tab.set_default_timeout(60_000)
        tab.on("pageerror", troubles.append)
        tab.on("console", lambda said: "Failed to load resource" in said.text or troubles.append(said.text))
        tab.on(
            "request", lambda asked: (asked.url.startswith(url) and token not in asked.url) or troubles.append(asked)
        )
        tab.goto(url)
        tab.locator("#token:focus").wait_for()
        tab.keyboard.type(f"{token}\n")
        tab.locator("#prompt:focus").wait_for()
        return tab

    with contextlib.ExitStack() as tabs:
        yield opened
    assert troubles == []


def say(tab, text):
    tab.locator("#send").wait_for()
    tab.locator("#prompt").fill(text)
    tab.keyboard.press("Enter")


def press(tab, label):
    """Reach a button with the keyboard alone, going back from where the focus is, and press it."""
    for _ in range(20):
        if tab.evaluate("document.activeElement.innerText") == label:
            return tab.keyboard.press("Enter")
        tab.keyboard.press("Shift+Tab")
    raise AssertionError(f"The keyboard does not reach {label}.")


def test_approving_twice_after_a_kill_makes_one_write(command, sign_in):
    server = command()
    tab, other = sign_in(server.url, TOKEN), sign_in(server.url, TOKEN)
    say(tab, PAY_FROM_CODE)
    tab.locator("#chat .question").wait_for()
    other.get_by_role("link", name="Inbox").click()
    other.locator("#inbox .question").wait_for()
    other.route("**/api/questions*", lambda route: route.abort())  # So that its inbox stays out of date.
    server.restart()
    press(tab, "Approve")
    tab.get_by_text("The call is ok.").wait_for()
    with other.expect_response("**/answers") as second:
        other.get_by_role("button", name="Approve").click()
    assert (second.value.status, server.paid) == (202, [7, 500])
    tab.reload()
    tab.get_by_text("The call is ok.").wait_for()
    assert tab.locator(".assistant").all_inner_texts() == ["One moment.", "The call is ok."]

    say(tab, do("pay", amount=2**60 + 1, note=f"{HOSTILE}\u202e"))
    assert tab.locator("#chat dd").last.inner_text() == HOSTILE + r"\u{202e}"
    assert tab.locator("#chat dd").first.inner_text() == str(2**60 + 1)
    press(tab, "Reject")
    tab.keyboard.type("No.\n")
    tab.get_by_text("The call is denied.").wait_for()
    say(tab, do("seats"))
    tab.locator("#chat").get_by_label("Answer", exact=True).fill("4")
    tab.keyboard.press("Enter")
    tab.get_by_text("The call is ok.").nth(1).wait_for()
    say(tab, HOSTILE)
    tab.get_by_text(f"You said: {HOSTILE}").wait_for()
    assert not tab.evaluate("window.broken") and tab.locator("main img").count() == 0

    tab.get_by_role("link", name="Open the run").first.click()
    tab.frame_locator("iframe").get_by_text("A large payment.").first.wait_for()
    assert tab.frames[1].evaluate("origin") == "null"


def test_a_slow_reply_does_not_replace_a_newer_one(command, sign_in, tmp_path):
    tab, held = sign_in(command().url, TOKEN), []
    (tmp_path / "brake").touch()
    tab.route("**/api/threads/*", lambda route: held.append((route, route.fetch())), times=1)
    say(tab, do("linger"))
    tab.locator("#stop").wait_for()
    (tmp_path / "brake").unlink()
    tab.get_by_text("The call is ok.").wait_for()
    tab.locator("#send").wait_for()

    [(route, while_running)] = held
    tab.route("**/events", lambda route: None)  # So that a page that took the run for unfinished would stay so.
    with tab.expect_request_finished(lambda request: request == route.request):
        route.fulfill(response=while_running)
    tab.evaluate("new Promise(done => setTimeout(done, 100))")
    assert tab.locator("#send").is_visible()


@pytest.fixture
def support_desk(tmp_path):
    port = free_port()
    example = [sys.executable, ROOT / "examples" / "support.py", "--port", str(port)]
    with subprocess.Popen(
        example, cwd=tmp_path, env=environment(tmp_path), stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            _, *lines = (process.stdout.readline() for _ in range(4))
            wait_until(lambda: listening(port), "the desk listens")
            yield f"http://127.0.0.1:{port}", dict(map(str.split, lines))
        finally:
            process.kill()


def test_staff_edit_a_refund_while_the_customer_goes_on(support_desk, sign_in, tmp_path):
    url, tokens = support_desk
    customer, staff = sign_in(url, tokens["customer-1"], **PHONE), sign_in(url, tokens["staff"], **PHONE)
    say(customer, "Refund $600 for A2")
    customer.get_by_text("Waiting for staff").wait_for()
    say(customer, "Refund $25 for B1")
    customer.get_by_text("At most $0").wait_for()
    assert customer.locator("#chat .question, .call, #log a").count() == 0

    staff.get_by_role("link", name="Inbox").click()
    staff.get_by_role("button", name="Edit").click()
    staff.get_by_label("dollars").fill("-1")
    staff.keyboard.press("Enter")
    staff.get_by_text("still open").wait_for()
    for tab in (customer, staff):
        assert tab.evaluate(
            "[...document.querySelectorAll('body *')].every(e => e.getBoundingClientRect().right <= 360)"
        )
    staff.get_by_label("dollars").fill("450")
    staff.keyboard.press("Enter")
    customer.get_by_text("I have refunded $450 for order A2.").wait_for()
    with contextlib.closing(sqlite3.connect(tmp_path / "support-desk" / "shop.db")) as shop:
        assert shop.execute("SELECT order_id, dollars FROM refunds").fetchall() == [("A2", 450)]
