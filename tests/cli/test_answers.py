"""Answering a run's questions, by flag and at the terminal."""

import re
import runpy
import shlex
from argparse import Namespace
from pathlib import Path

import pytest

from sekisho.cli.lookup import source_flags
from sekisho.testing import call
from tests.cli.samples import BANK, HOSTILE, SPELLED

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def login(monkeypatch):
    monkeypatch.setenv("LOGNAME", "aoi")


@pytest.fixture
def pause(sekisho, server):
    """Starts a run that makes these calls, and gives its pending questions."""

    def paused(*calls, agent="agent"):
        server.says(list(calls), "Settled.")
        return sekisho("run", "Pay.", "--agent", f"{BANK}:{agent}", "--json").json["pending"]

    return paused


def ledger():
    return Path("ledger.txt").read_text() if Path("ledger.txt").exists() else ""


def remedies(text):
    return [shlex.split(command) for command in re.findall(r"(?:Either|or): +sekisho (.*)", text)]


def answers(sekisho):
    calls = sekisho("show", "last", "--json").json["calls"]
    return [(each["outcome"], each["answer"]) for made in calls for each in made["questions"]]


def test_the_remedy_for_a_run_that_a_program_made_asks_for_its_agent(sekisho, server):
    server.says([call("pay", to="Ann", amount=500)], "Settled.")
    runpy.run_path(str(BANK))["agent"].replace(journal="own.db").run("Pay.")
    approve, _ = remedies(sekisho("show", "last", "--journal", "own.db").out)
    approve[approve.index("FILE.py:NAME")] = f"{BANK}:agent"
    assert (sekisho(*approve).code, ledger()) == (0, "Ann 500\n")


def test_a_printed_remedy_that_is_repeated_does_not_answer_the_next_question(sekisho, pause, monkeypatch):
    monkeypatch.setenv("BANK_RATE", "150")
    (first,) = pause(call("pay", to="Ann", amount=5), agent="rated")
    approve, reject = remedies(sekisho("show", "last").out)
    assert approve[2:] == ["--approve", first["question_id"]] and first["question_id"] != first["id"]
    monkeypatch.setenv("BANK_RATE", "300")
    assert "The rate is 300." in sekisho(*approve).err
    before = sekisho("runs", "--export", "last").out
    again = sekisho(*approve)
    assert again.code == 4 and "(approved by aoi), so its answer changes nothing" in again.err
    assert sekisho(*reject).code == 2 and sekisho("runs", "--export", "last").out == before and not ledger()
    by_call = sekisho("resume", "last", "--approve", first["id"])
    assert by_call.code == 0 and "answers a new question: 'The rate is 300.'" in by_call.err
    assert sekisho(*approve)[:2] == (0, "Settled.\n") and ledger() == "Ann 5\n"


def test_each_role_is_answered_by_its_own_id(sekisho, pause):
    clerk, manager = pause(call("pay", to="Ann", amount=5), agent="signed")
    assert (clerk["role"], manager["role"], clerk["id"]) == ("clerk", "manager", manager["id"])
    assert f"pay needs approval from manager ({manager['question_id']})" in sekisho("show", "last").out
    for answering, code in ((clerk, 4), (manager, 0)):
        for vague in ([], [clerk["id"]]):
            refused = sekisho("resume", "last", "--approve", *vague)
            assert refused.code == 2 and f"{manager['question_id']} (pay) needs approval from manager" in refused.err
        assert not ledger()
        name = ["--by", "Mori"] if answering is manager else []
        assert sekisho("resume", "last", "--approve", answering["question_id"], *name).code == code
    shown = sekisho("show", "last").out
    assert "pay: approved by aoi as clerk." in shown and "pay: approved by Mori as manager." in shown


def test_reasons_and_edits_reach_the_model_and_the_record(sekisho, server, pause):
    ann, bob, cai = (each["id"] for each in pause(*(call("pay", to=to, amount=500) for to in ("Ann", "Bob", "Cai"))))
    flags = ["--reject", ann, "--reason", HOSTILE, "--reject", bob, "--reason", "Not Bob."]
    ran = sekisho("resume", "last", *flags, "--approve", cai, "--args", '{"amount": 300, "memo": "less"}')
    assert ran.code == 0 and ledger() == "Cai 300\n"
    assert 'pay to="Bob" amount=500 memo=""\n  → denied (approval): A person rejected this call. Not Bob.' in ran.err
    assert 'amount=300 memo="less"' in ran.err and "→ Paid.\n    A person changed the arguments." in ran.err
    assert server.heard()[-3].endswith(HOSTILE) and server.heard()[-2].endswith("Not Bob.")
    assert [(outcome, answer["by"], answer["reason"], answer["args"]) for outcome, answer in answers(sekisho)] == [
        ("rejected", "aoi", HOSTILE, {}),
        ("rejected", "aoi", "Not Bob.", {}),
        ("approved", "aoi", "", {"amount": 300, "memo": "less"}),
    ]
    shown = sekisho("show", "last").out
    assert f"Reason: {SPELLED}" in shown and 'Changed: amount from 500 to 300, memo from "" to "less"' in shown


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--approve", "--args", '{"amount": "much"}'], "still open"),
        (["--approve", "--args", "[]"], "JSON object"),
        (["--approve", "--reason", "Fine."], "--reason goes with --reject"),
        (["--result", "Paid."], "--result goes with --took-effect"),
        (["--answer", "3"], "needs approval: --approve or --reject"),
        (["--answer", "a", "b", "c"], "Put quotes"),
    ],
)
def test_an_answer_that_cannot_be_used_changes_nothing(sekisho, pause, flags, said):
    pause(call("pay", to="Ann", amount=500))
    ran = sekisho("resume", "last", *flags)
    assert ran.code == 2 and said in ran.err and answers(sekisho) == [("waiting", None)]


def test_a_tool_that_asks_gets_values_of_its_types(sekisho, pause):
    (asked,) = pause(call("split", total=90), agent="asking")
    assert (asked["kind"], asked["schema"]) == ("input", {"type": "integer"})
    answer, _ = remedies(shown := sekisho("show", "last").out)
    assert "Among how many?" in shown and "Wanted: integer" in shown
    assert "needs a value" in sekisho(*answer[:-1]).err and sekisho(*answer[:-1], "some").code == 2
    assert sekisho(*answer[:-1], "3").code == sekisho(*answer[:-1], "3").code == 4
    assert sekisho("resume", "last", "--answer", "1e3").code == 0 and ledger() == "1e3 30\n"


def test_a_question_that_was_left_open_is_answered_later_in_a_run_of_its_own(sekisho, server):
    server.says(call("pay", to="Ann", amount=5), "I have asked.", "You are welcome.", "It is paid.")
    asked = sekisho("run", "Pay.", "--agent", f"{BANK}:patient", "--thread", "t")
    assert asked[:2] == (0, "I have asked.\n") and "→ waiting" in asked.err and "approval from staff" in asked.err
    approve, _ = remedies(asked.err)
    assert remedies(sekisho("run", "Thanks.", "--agent", f"{BANK}:patient", "--thread", "t").err)[0][2:] == approve[2:]
    assert sekisho(*approve)[:2] == sekisho(*approve)[:2] == (0, "It is paid.\n") and ledger() == "Ann 5\n"
    paid, thanked, _ = (run["run_id"] for run in sekisho("runs", "--json").json)
    assert "◆ pay: approved by aoi as staff. Staff must agree.\n● pay" in sekisho("show", paid).out
    assert [outcome for outcome, _ in answers(sekisho)] == ["approved"]
    earlier = sekisho("show", thanked, "--json").json
    assert (earlier["output"], earlier["pending"]) == ("You are welcome.", [])
    assert sekisho("replay", paid).code == 0  # Its agent is known, though no command named it.


def test_a_question_that_has_expired_takes_no_answer(sekisho, pause, monkeypatch):
    (asked,) = pause(call("pay", to="Ann", amount=5), agent="patient")
    monkeypatch.setattr("time.time", lambda: asked["expires"] + 1)
    assert answers(sekisho) == [("expired", None)] and not remedies(sekisho("show", "last").out)
    late = sekisho("resume", "last", "--approve", asked["question_id"])
    assert late.code == 2 and "has expired" in late.err and not ledger()


def test_a_chat_goes_on_past_an_open_question_until_resume_asks_it(terminal, server):
    server.says(call("pay", to="Ann", amount=5), "I have asked.", "It is paid.")
    chat = terminal("chat", "--agent", f"{BANK}:patient")
    chat.say("Pay.")
    assert "Run it?" not in chat.sees("1 question left open.")
    chat.say("/resume")
    chat.sees("Run it?")
    chat.enter("y")
    chat.sees("It is paid.")
    assert ledger() == "Ann 5\n"


@pytest.fixture
def uncertain(process, sekisho, server, monkeypatch):
    server.says(call("pay", to="Ann", amount=5), "Settled.")
    with monkeypatch.context() as patched:
        patched.setenv("BANK_CRASHES", "1")
        process("run", "Pay Ann.", "--agent", BANK)
    assert sekisho("resume", "last").code == 4


def test_a_write_that_took_effect_can_be_given_its_result(sekisho, server, uncertain):
    assert sekisho("resume", "last", "--took-effect", "--result", "Receipt 7.").code == 0
    assert (server.heard()[-1], ledger()) == ("Receipt 7.", "Ann 5\n")
    assert "pay: took effect, according to aoi." in sekisho("show", "last").out


@pytest.mark.parametrize("named", [True, False])
def test_a_run_that_paused_under_format_1_is_answered_by_its_calls_id(sekisho, monkeypatch, named):
    monkeypatch.syspath_prepend(ROOT)
    Path("old.py").write_text("from tests.journal.shop import shop\nagent = shop(None, [])")
    sekisho("runs", "--import", ROOT / "tests/journal/formats/1/paused.jsonl")
    (asked,) = sekisho("show", "paused", "--json").json["pending"]
    approve = remedies(sekisho("show", "paused").out)[0][:4]
    assert approve[-1] == asked["id"] == asked["question_id"]
    for command in (approve if named else approve[:-1], approve):
        ran = sekisho(*command, "--agent", "old.py", "--json").json
        assert [each["status"] for each in ran["calls"] if each["name"] == "charge"] == ["ok", "ok"]
    assert [outcome for outcome, _ in answers(sekisho)] == ["approved"]


def test_at_a_terminal_a_call_is_refused_with_a_reason_or_edited_until_it_is_valid(terminal, sekisho, server):
    server.says([call("pay", to="Ann", amount=500), call("pay", to="Bob", amount=200)], "Settled.")
    run = terminal("run", "Pay them.", "--agent", BANK, width=120)

    def after(text, typed, times=1):
        run.sees(text, times)
        run.press("C-u")
        run.enter(typed)

    after("Run it?", "s")
    after("Reason:", "別のカードで")
    after("Run it?", "e", 2)
    after('Arguments: {"to": "Bob", "amount": 200', "oops")
    after("press Ctrl-C to change nothing.\n  Arguments: oops", '{"amount": "much"}')
    after('amount="much" memo=""\n  Run it?', "y")
    run.sees("still open")
    after("Run it?", "e", 4)
    after('Arguments: {"to": "Bob", "amount": 200', '{"amount": 150}')
    after('amount=150 memo=""\n  Run it?', "y")
    assert run.sees("[exit 0]").count("◆ pay needs approval") == 3
    assert ledger() == "Bob 150\n" and server.heard()[-2].endswith("別のカードで")
    assert [answer["by"] for _, answer in answers(sekisho)] == ["aoi", "aoi"]


def test_at_a_terminal_a_tools_questions_are_answered(terminal, server):
    server.says(call("split", total=90), "Settled.")
    run = terminal("run", "Split it.", "--agent", f"{BANK}:asking")
    for times, typed in enumerate(("some", "3", "007"), 1):
        run.sees("Answer (or just Enter):", times)
        run.enter(typed)
    assert "does not fit" in run.sees("[exit 0]") and ledger() == "007 30\n"


def test_at_a_terminal_one_roles_no_ends_the_asking(terminal, server):
    server.says(call("pay", to="Ann", amount=5), "Settled.")
    run = terminal("run", "Pay.", "--agent", f"{BANK}:signed")
    assert "needs approval from clerk" in run.sees("Run it?")
    run.enter("n")
    assert "manager" not in run.sees("[exit 0]") and not ledger()


def test_at_a_terminal_an_uncertain_write_is_given_its_result(terminal, server, uncertain):
    run = terminal("resume", "last")
    run.sees("Did it take effect?")
    run.enter("g")
    run.sees("Result:")
    run.enter("Receipt 7.")
    run.sees("[exit 0]")
    assert (server.heard()[-1], ledger()) == ("Receipt 7.", "Ann 5\n")


@pytest.mark.parametrize("journal", [[], ["--journal", "bank.db"]])
def test_a_remedy_names_the_agent_and_journal_of_a_run_that_code_made(sekisho, server, journal):
    server.says(call("pay", to="Ann", amount=5), "Settled.")
    Path("app.py").write_text(Path(BANK).read_text() + "agent = signed.replace(journal='bank.db')")
    runpy.run_path("app.py")["agent"].run("Pay.", run_id="r1")
    first = remedies(sekisho("show", "r1", "-a", "app.py", *journal).out)[0]
    assert first[4:] == ["--agent", "app.py", *journal]
    second = remedies(sekisho(*first).err)[0]
    assert sekisho(*second).code == 0 and ledger() == "Ann 5\n"


@pytest.mark.parametrize("url", ["postgresql://ann:secret@db/runs", "postgresql://db/runs?password=secret"])
def test_a_remedy_does_not_print_a_journals_password(folder, url):
    assert source_flags(Namespace(agent=None, journal=url), "r1") == ["--journal", "URL"]


def test_an_uncertain_write_needs_no_id_though_two_roles_approved_it(process, sekisho, pause, monkeypatch):
    clerk, manager = (each["question_id"] for each in pause(call("pay", to="Ann", amount=5), agent="signed"))
    with monkeypatch.context() as patched:
        patched.setenv("BANK_CRASHES", "1")
        process("resume", "last", "--approve", clerk, "--approve", manager)
    assert sekisho("resume", "last").code == 4
    assert sekisho("resume", "last", "--took-effect").code == 0 and ledger() == "Ann 5\n"
