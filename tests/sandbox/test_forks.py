"""A fork harms the sandboxes of neither side."""

import pytest

from tests.forking import both_ways, has_ended, running, succeeds
from tests.sandbox.conftest import eventually, local


@both_ways
@pytest.mark.parametrize("kind", ["python", "portable"])
def test_sessions_stay_with_the_parent_and_the_child_is_told(kind, fork):
    local(kind)
    succeeds(f"""
        from sekisho.sandbox import Python
        engine = Python(tier={"native" if kind == "python" else kind!r}, files={{"given": "yes"}})
        session, ask = engine.session(), calling(engine.as_tool())
        for run in session.execute, ask:
            run(code="x = 'kept'; open('made', 'w').write('too')")
        def child():
            assert "new sandbox" in ask(code="x") and ask(code="x = 2; x") == "2"
            done = session.execute("open('given').read(), 'x' in globals()")
            assert done.value == ["yes", False] and "new sandbox" in done.notes[0]
            assert session.execute("1").notes == ()
        for work in child, engine.close, session.close, lambda: None:
            {fork}(work)
            check = "x + open('made').read()"
            assert session.execute(check).value == ask(code=check) == "kepttoo"
    """)


def test_a_child_does_not_delete_a_remote_session(azure_server):
    program = """
        from sekisho.sandbox import AzureSessions
        with AzureSessions(sys.argv[1], credential=lambda: sys.argv[2]).session() as session:
            session.execute("x = 1")
            in_child(lambda: session.execute("x = 2"))
            assert session.execute("x").value == 1
    """
    succeeds(program, azure_server.url, azure_server.TOKEN)


@pytest.mark.parametrize("kind", ["python", "portable", "javascript", "shell", "container"])
def test_a_sandbox_ends_with_a_killed_host_whose_child_lives(kind, tmp_path, monkeypatch):
    local(kind)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    program = """
        from tests.sandbox.conftest import ENGINES, family
        session = ENGINES[sys.argv[1]]().session()
        session.execute("")
        print(*family(), flush=True)
        leave_a_child()
        time.sleep(60)
    """
    with running(program, kind) as host:
        processes, _ = host.stdout.readline().split(), host.stdout.readline()
        assert processes and list(tmp_path.glob("sekisho-*"))
        host.kill()
        eventually(lambda: all(map(has_ended, processes)) and not list(tmp_path.glob("sekisho-*")))


def test_a_fork_while_a_program_runs_or_the_fork_server_starts():
    local("python")
    succeeds("""
        from sekisho.sandbox import Python
        session, done = Python().session(), []
        (busy := threading.Thread(target=lambda: done.append(session.execute("import time; time.sleep(1); 1")))).start()
        def child():
            assert session.execute("2").value == 2
        time.sleep(0.02)
        while busy.is_alive():
            in_child(child)
        assert done[0].value == 1
    """)
