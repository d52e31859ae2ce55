"""runs, show, resume and replay."""

from pathlib import Path

import pytest

from sekisho import Agent, Context, tool
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import User
from tests.cli.samples import BANK, HOSTILE, SPELLED


@pytest.fixture
def paused(sekisho, server):
    """A run that waits on two payments, and their ids."""
    server.says([call("pay", to="Ann", amount=500), call("pay", to="Bob", amount=200)], "Settled.")
    report = sekisho("run", "Pay them.", "--agent", BANK, "--json").json
    return report["run_id"], *(each["id"] for each in report["pending"])


@pytest.fixture
def done(sekisho, server):
    server.says(["Paying.", call("pay", to="Ann", amount=5)], "Paid Ann.")
    return sekisho("run", "Pay Ann.", "--agent", BANK, "--json").json["run_id"]


def ledger():
    return Path("ledger.txt").read_text()


def test_runs_are_listed_newest_first_and_filtered(sekisho, done, paused):
    header, *rows = (line.split() for line in sekisho("runs").out.splitlines())
    assert header[0] == "RUN" and [(row[0], row[3]) for row in rows] == [(paused[0], "paused"), (done, "done")]
    for flags in (["--status", "done"], ["--before", paused[0]], ["--thread", done]):
        assert [run["run_id"] for run in sekisho("runs", "--json", *flags).json] == [done]


def test_the_journal_is_private_and_in_the_user_data_folder(done, tmp_path):
    kept = [path for path in (tmp_path / "data/sekisho").rglob("*") if path.is_file()]
    assert "runs.db" in [path.name for path in kept]
    assert not any(path.stat().st_mode & 0o077 for path in kept)


def test_a_run_is_exported_shown_replayed_deleted_and_imported(sekisho, done):
    before = sekisho("show", done).out
    Path("run.jsonl").write_text(sekisho("runs", "--export", done).out)
    assert sekisho("runs", "--delete", done).code == 0 and sekisho("runs", "--json").json == []
    assert sekisho("show", "run.jsonl").out == before
    assert sekisho("replay", "run.jsonl").code == 2  # An export never chooses the code that is loaded.
    assert sekisho("replay", "run.jsonl", "--agent", BANK).code == 0
    assert sekisho("runs", "--import", "run.jsonl").code == 0
    assert sekisho("show", done).out == before
    assert sekisho("runs", "--delete-thread", done).err == "Deleted 1 run.\n"


def test_show_gives_the_timeline_one_request_json_or_a_page(sekisho, done):
    timeline = (
        '> Pay Ann.\nstep 1 · scripted\nPaying.\n● pay to="Ann" amount=5\n  → Paid.\nstep 2 · scripted\nPaid Ann.'
    )
    assert timeline in sekisho("show", "last").out
    assert "│ You keep the books." in (second := sekisho("show", done, "--step", 2).out) and "│ Paid.\n" in second
    assert sum(sekisho("show", done, "--step", 1, "--json").json["tokens"].values()) == 100
    assert sekisho("show", done, "--step", 3).code == 2
    assert sekisho("show", done, "--json").json["calls"][0]["result"] == "Paid."
    assert sekisho("show", done, "--html", "run.html").code == 0 and "Paid Ann." in Path("run.html").read_text()


def test_show_tells_of_imported_messages_labels_and_a_hand_off(sekisho):
    @tool(effect="read", untrusted=True)
    def mail(ctx: Context) -> None:
        """Fetch the mail."""
        ctx.state["mail"] = "From a stranger."

    @tool(effect="read")
    def recall(ctx: Context) -> str:
        """Read it."""
        return ctx.state["mail"]

    billing = Agent(ScriptedModel("Billing here."), name="billing")
    screen = Agent(ScriptedModel('{"value": true}')).quarantine(mail, name="screen", summary="Ask.", output=bool)
    model = ScriptedModel(call("screen", question="Any mail?"), call("recall"), call("transfer_to_billing"))
    Agent(model, tools=[screen, recall], handoffs=[billing], journal="own.db").run("Hi.", history=[User(HOSTILE)])
    shown = sekisho("show", "last", "--journal", "own.db", "--full").out
    assert f"Imported User: {SPELLED}\n> Hi." in shown and "Read untrusted content." in shown.partition("● recall")[2]
    assert "● transfer_to_billing\n  → The agent billing now has the conversation." in shown


def test_what_was_recorded_shows_as_text(sekisho, server):
    server.says([HOSTILE, call("pay", to=HOSTILE, amount=500, memo=f"{HOSTILE}\n")])
    sekisho("run", HOSTILE, "--agent", BANK)
    for command in (["runs"], ["show", "last"], ["show", "last", "--full"], ["show", "last", "--step", 1]):
        shown = sekisho(*command).out
        assert SPELLED in shown and shown.replace("\n", "").isprintable()


def test_each_pending_call_gets_its_own_decision_in_another_process(process, paused):
    run, ann, bob = paused
    assert process("resume", run, "--reject", ann, "--approve", bob)[:2] == (0, "Settled.\n")
    assert ledger() == "Bob 200\n"


def test_a_decision_that_does_not_fit_changes_nothing(sekisho, paused):
    run, ann, _ = paused
    for flags in (["--approve"], ["--approve", "other"], ["--took-effect", ann], ["--approve", ann, "--reject", ann]):
        assert sekisho("resume", run, *flags).code == 2
    assert len(sekisho("show", run, "--json").json["pending"]) == 2 and not Path("ledger.txt").exists()


@pytest.mark.parametrize(("flag", "payments"), [("--took-effect", 1), ("--run-again", 2)])
def test_a_write_that_crashed_waits_for_a_person(process, sekisho, server, monkeypatch, flag, payments):
    server.says(call("pay", to="Ann", amount=5), "Paid.")
    with monkeypatch.context() as patched:
        patched.setenv("BANK_CRASHES", "1")
        assert process("run", "Pay Ann.", "--agent", BANK).code == 9
    assert sekisho("runs", "--json").json[0]["status"] == "unfinished"
    ran = sekisho("resume", "last")
    assert ran.code == 4 and "may or may not have taken effect" in ran.err
    assert sekisho("resume", "last", "--approve").code == 2
    assert sekisho("resume", "last", flag)[:2] == (0, "Paid.\n")
    assert ledger() == "Ann 5\n" * payments


def test_resuming_a_run_that_is_over_repeats_only_its_answer(sekisho, server, done):
    assert sekisho("resume", done)[:2] == (0, "Paid Ann.\n")
    assert len(server.requests) == 2 and ledger() == "Ann 5\n"


def test_a_fork_goes_on_from_a_step_with_another_model(sekisho, server, done):
    server.says("Ann has her money.")
    fork = sekisho("resume", done, "--from-step", 2, "--model", "chat:other", "--json").json
    assert (fork["output"], server.requests[-1]["model"], ledger()) == ("Ann has her money.", "other", "Ann 5\n")
    assert sekisho("show", done, "--json").json["output"] == "Paid Ann."


def test_a_run_is_found_in_the_agents_own_journal(sekisho, server):
    server.says(call("pay", to="Ann", amount=500), "Paid.")
    run = sekisho("run", "Pay.", "--agent", f"{BANK}:with_journal", "--json").json["run_id"]
    assert sekisho("runs", "--json").json == []
    assert [each["run_id"] for each in sekisho("runs", "--journal", "bank.db", "--json").json] == [run]
    assert sekisho("resume", run, "--approve").code == 0


def test_replay_runs_nothing_and_finds_what_a_changed_harness_changes(sekisho, server, done):
    assert sekisho("replay", done)[:2] == (0, f"Run {done} replays the same.\n")
    changed = sekisho("replay", done, "--agent", f"{BANK}:frozen", "--json")
    assert changed.code == 1 and "frozen" in changed.json["difference"]["replayed"]
    audited = sekisho("replay", done, "--agent", f"{BANK}:frozen", "--audit")
    assert audited.code == 1 and "Frozen.before_tool" in audited.out
    assert len(server.requests) == 2 and ledger() == "Ann 5\n"
