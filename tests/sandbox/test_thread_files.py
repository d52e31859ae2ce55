"""A thread's files outlast the session that made them."""

import hashlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sekisho import Agent, Approve, Context, File, Harness, tool
from sekisho.journal import open_journal
from sekisho.sandbox import workspace as workspaces
from sekisho.testing import ScriptedModel, call, replay
from tests.checks import results
from tests.journal.victims import started
from tests.sandbox.conftest import local

LIST = """import os
{os.path.join(folder, name)[2:]: open(os.path.join(folder, name)).read()
 for folder, _, names in os.walk('.') for name in names}"""


@pytest.fixture
def journal(tmp_path):
    return open_journal(tmp_path / "runs.db")


def run(sandbox, journal, code, thread="t", files=(), **options):
    """The result of one program."""
    sandbox = sandbox.as_tool()
    model = ScriptedModel(call(sandbox.name, **{sandbox.schema["required"][0]: code}), "Done.")
    return results(Agent(model, tools=[sandbox], journal=journal, **options).run("Go.", thread=thread, files=files))[-1]


def listed(sandbox, journal, thread="t"):
    return json.loads(run(sandbox, journal, LIST, thread).text.splitlines()[0])


def write_and_wait(pipe, path):
    pipe.send(run(local("python"), path, "x = 1; open('out.csv', 'w').write('kept' * 5000)").status)
    pipe.recv()


def test_files_outlive_their_process_and_go_with_their_thread(tmp_path, journal):
    with started(write_and_wait, tmp_path / "runs.db") as (process, pipe):
        assert pipe.recv() == "ok"
        process.kill()
    found = run(sandbox := local("python").as_tool(), journal, "open('out.csv').read() == 'kept' * 5000")
    assert (
        found.text.startswith("true\nThis ran in a new sandbox")
        and "files in the working folder are back" in found.text
    )
    assert (found.files, found.workspace) == ((), None)
    assert listed(sandbox, journal, "other") == {}
    journal.delete(thread="t")
    assert listed(sandbox, journal) == {}
    assert b"keptkept" not in (tmp_path / "runs.db").read_bytes()


@pytest.mark.parametrize(
    ("kind", "write", "read"),
    [
        ("portable", "open('a', 'w').write('kept')", "open('a').read()"),
        ("javascript", "Deno.writeTextFileSync('a', 'kept')", "Deno.readTextFileSync('a')"),
        ("shell", "echo kept > a", "cat a"),
        ("container-shell", "echo kept > a", "cat a"),
    ],
)
def test_every_local_engine_keeps_them(make, journal, write, read):
    run(make(), journal, write)
    assert run(make(), journal, read).text.startswith("kept")


names = st.sampled_from(["given", "attached", ".env", "a", "a/b", "a/c"])
MAKE_ROOM = """import os, shutil
if os.path.isfile(top := name.split('/')[0]): os.remove(top)
if os.path.isfile(name): os.remove(name)
shutil.rmtree(name, ignore_errors=True)
"""
WRITE = "os.makedirs(os.path.dirname(name) or '.', exist_ok=True); open(name, 'w').write(text)"


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 1), names, st.sampled_from([None, "", "one", "two"])), min_size=3, max_size=8))
def test_two_workers_that_take_turns_see_one_workspace(steps):
    journal, expected = open_journal(None), {"given": "by the engine", "attached": "to the prompt"}
    engines = [local("python", files={"given": expected["given"]}) for _ in range(3)]
    workers = [engine.as_tool() for engine in engines]
    run(workers[0], journal, "1", files=[File("attached", b"to the prompt")])
    for worker, name, text in steps:
        code = f"name, text = {name!r}, {text!r}\n{MAKE_ROOM}{'' if text is None else WRITE}"
        assert run(workers[worker], journal, code).status == "ok"
        in_the_way = {name, name.split("/")[0]}
        expected = {key: old for key, old in expected.items() if key not in in_the_way and key.split("/")[0] != name}
        expected |= {} if text is None else {name: text}
    assert [listed(worker, journal) for worker in workers] == [expected] * 3
    for engine in engines:
        engine.close()


def test_files_that_were_not_returned_last_too(journal):
    class Withhold(Harness):
        def after_tool(self, call, result, ctx):
            ctx.deny("Not for the model.")

    code = "for n in range(250): open(f'{n}.txt', 'w').write('.')"
    assert run(local("python"), journal, code, harness=[Withhold()]).files == ()
    assert run(local("python"), journal, "import os; len(os.listdir())").text.startswith("250\n")


def test_a_paused_program_that_moves_changes_a_file_once(journal):
    @tool
    def sign(ctx: Context) -> None:
        """Get a signature."""
        ctx.require_approval("Sign.")

    def agent(*script):
        return Agent(ScriptedModel(*script), tools=[local("python", tools=[sign])], journal=journal)

    run(local("python"), journal, "open('log', 'w').write('a')")
    paused = agent(call("python", code="open('log', 'a').write('b'); sign()")).run("Go.", thread="t")
    done = agent("Done.").resume(paused.run_id, {paused.pending[0].id: Approve()})
    assert listed(local("python"), journal) == {"log": "ab"}
    assert replay(agent(), done.transcript) is None


def test_a_fork_has_the_files_of_its_step_and_a_sub_agent_has_its_own(journal):
    run(local("python"), journal, "open('a', 'w').write('old')")
    run(local("python"), journal, "open('a', 'w').write('new')")
    helper = Agent(
        ScriptedModel(call("python", code=f"open('b', 'w').close()\n{LIST}"), "Done."), tools=[local("python")]
    )
    tools = [local("python"), helper.as_tool(name="helper", summary="Helps.")]
    agent = Agent(
        ScriptedModel(call("helper", task="Go."), call("python", code=LIST), "Done."), tools=tools, journal=journal
    )
    result = agent.resume(agent.fork(journal.runs()[0].run_id, step=1))
    seen = [each.text.splitlines()[0] for each in results(result) if each.name == "python"]
    assert seen[-2:] == ['{"b": ""}', '{"a": "old"}']


def test_a_folder_of_the_users_own_is_not_stored(journal, workspace):
    assert run(local("shell", workspace=workspace), journal, "echo kept > a").workspace is None


def test_a_file_past_the_scan_is_not_taken_for_deleted(journal, monkeypatch):
    monkeypatch.setattr(workspaces, "MAX_SCANNED", 3)
    run(sandbox := local("shell").as_tool(), journal, "mkdir z; echo kept > z/a")
    assert run(sandbox, journal, "touch 1 2 3").workspace.removed == ()


def test_a_large_result_reaches_the_user_as_it_was_when_its_program_ended():
    block = bytes(range(251)) * 4178
    with local("python").session() as session:
        (file,) = session.execute("with open('big', 'wb') as f: f.writelines([bytes(range(251)) * 4178] * 70)").files
        session.execute("open('big', 'w').close()")
    found, wanted = hashlib.sha256(), hashlib.sha256()
    for chunk in file.chunks():
        found.update(chunk)
    for _ in range(70):
        wanted.update(block)
    assert (file.size, found.digest()) == (70 * len(block), wanted.digest())
