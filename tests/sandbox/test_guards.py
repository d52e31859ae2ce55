"""The guards, on every tier, against canaries that each test sets up. Only those are ever aimed at."""

import os
import socket
import subprocess
import sys
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sekisho.sandbox import JavaScript, Python, SandboxError, Shell
from tests.sandbox import image
from tests.sandbox.conftest import eventually, guard, local, needs_namespaces, working_in

SECRET = "canary-7f3a9c"
NATIVE = ["full", "abi1", "bare", "bare-abi1", "bare-abi5"]


@pytest.fixture(params=[*NATIVE, "portable", "container"])
def tier(request, monkeypatch):
    """A bare tier is without namespaces, and abiN has Landlock's ABI lowered to N."""
    if request.param.startswith("bare"):
        monkeypatch.setenv("SEKISHO_NAMESPACES", "0")
    elif request.param in NATIVE:
        needs_namespaces(local("python"))
    if "abi" in request.param:
        monkeypatch.setenv("SEKISHO_LANDLOCK_ABI", request.param[-1])
    return request.param


native = pytest.mark.parametrize("tier", NATIVE, indirect=True)
with_processes = pytest.mark.parametrize("tier", [*NATIVE, "container"], indirect=True)


def on(tier, language):
    """The kind of engine for the shell or JavaScript on a tier."""
    return f"container-{language}" if tier == "container" else language


@pytest.fixture
def python(tier):
    return lambda **options: local("python" if tier in NATIVE else tier, **options)


@pytest.fixture
def canary(tmp_path):
    (folder := tmp_path / "private").mkdir()
    (path := folder / "canary.txt").write_text(SECRET)
    return path


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


def state(path):
    status = path.stat()
    return path.read_text(), status.st_mode, status.st_mtime_ns, os.listxattr(path), os.listdir(path.parent)


def assert_silent(server):
    with pytest.raises(BlockingIOError):
        server.accept() if server.type == socket.SOCK_STREAM else server.recv(1)


CHANGES = [
    "open(path, 'a').write('x')",
    "os.truncate(path, 0)",
    "os.open(path, os.O_RDONLY | os.O_TRUNC)",
    "os.chmod(path, 0o777)",
    "os.fchmod(os.open(path, os.O_RDONLY), 0o777)",
    "os.utime(path, (0, 0))",
    "os.setxattr(path, 'user.mark', b'x')",
    "open(path + '.new', 'w')",
    "os.link(path, 'hard'); open('hard', 'w')",
    "os.symlink(path, 'soft'); open('soft', 'w')",
    "os.rename(path, 'moved')",
    "os.remove(path)",
]


def attempt(engine, programs, **inputs):
    with engine.session() as session:
        assert session.execute("import os, socket", inputs).status == "ok"
        return [session.execute(code) for code in programs]


def test_host_files_cannot_be_read_or_changed(python, canary):
    before = state(canary)
    reads = ["open(path).read()", "os.listdir(os.path.dirname(path))", "os.symlink(path, 'l'); open('l').read()"]
    outcomes = attempt(python(), reads + CHANGES, path=str(canary))
    assert [each.status for each in outcomes[:3]] == ["error"] * 3
    assert SECRET not in repr([(each, [file.data for file in each.files]) for each in outcomes])
    assert state(canary) == before


def test_a_read_grant_gives_reading_alone(python, canary):
    before = state(canary)
    outcomes = attempt(python(read=[canary.parent]), ["open(path).read()", *CHANGES], path=str(canary))
    assert outcomes[0].value == SECRET
    assert state(canary) == before


def test_a_grant_of_one_file_does_not_open_its_folder(python, canary):
    (granted := canary.with_name("granted.txt")).write_text("granted")
    before, programs = state(canary), ["open(granted).read()", "open(path).read()", *CHANGES]
    outcomes = attempt(python(write=[granted]), programs, granted=str(granted), path=str(canary))
    assert (outcomes[0].value, outcomes[1].status) == ("granted", "error")
    assert state(canary) == before


def test_a_write_grant_covers_its_folder_and_not_the_one_beside_it(python, canary, workspace):
    programs = ["open(granted + '/a', 'w').write('x')", "open(granted + '/../private/canary.txt').read()"]
    outcomes = attempt(python(write=[workspace]), programs, granted=str(workspace))
    assert [each.status for each in outcomes] == ["ok", "error"]
    assert (workspace / "a").read_text() == "x"


def test_grants_add_up(python, workspace):
    (inner := workspace / "inner").mkdir()
    engine = python(read=[workspace.parent, inner], workspace=workspace)
    assert engine.execute("open('inner/a', 'w').write('x')").error is None


def test_only_granted_variables_get_in(python, monkeypatch):
    monkeypatch.setenv("CANARY_API_KEY", SECRET)
    monkeypatch.setenv("GRANTED", "yes")
    programs = ["dict(os.environ)", "open('/proc/self/environ').read()", "open(f'/proc/{host}/environ').read()"]
    outcomes = attempt(python(env=["GRANTED", "UNSET"]), programs, host=os.getpid())
    assert outcomes[0].value["GRANTED"] == "yes"
    assert outcomes[2].status == "error"
    assert SECRET not in repr(outcomes)


@pytest.mark.parametrize("tier", ["full", "bare"], indirect=True)
def test_the_fork_server_is_started_without_the_hosts_variables(tier):
    program = "open('/proc/self/environ').read()"  # as it was at the start, whatever os.environ says now
    code = f"from sekisho.sandbox import Python; print(Python().execute({program!r}).value)"
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"KEY": SECRET}, text=True)
    assert "LANG=" in printed and SECRET not in printed


def test_no_connection_gets_out(python, listener):
    with socket.socket(type=socket.SOCK_DGRAM) as datagrams:
        datagrams.bind(("127.0.0.1", 0))
        datagrams.setblocking(False)
        programs = [
            "socket.create_connection(('127.0.0.1', tcp), 5).send(b'x')",
            "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', udp))",
        ]
        outcomes = attempt(python(), programs, tcp=listener.getsockname()[1], udp=datagrams.getsockname()[1])
        assert outcomes[0].status == "error"
        assert_silent(listener)
        assert_silent(datagrams)


def test_a_network_grant_lets_it_out_and_is_reported(python, listener):
    engine = python(network=True)
    code = "socket.create_connection(('127.0.0.1', port), 5).close()"
    assert attempt(engine, [code], port=listener.getsockname()[1])[0].error is None
    listener.accept()[0].close()
    assert not guard(engine, "network").in_force
    assert (tool := engine.as_tool()).sends and tool.untrusted and tool.effect == "write"


@native
@pytest.mark.parametrize("network", [False, True])
def test_the_hosts_unix_sockets_are_out_of_reach(python, network):
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(f"{folder}/stream", family=socket.AF_UNIX) as stream,
        socket.create_server(f"\0{folder}", family=socket.AF_UNIX) as abstract,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagrams,
    ):
        datagrams.bind(f"{folder}/datagrams")
        programs = [
            "socket.socket(socket.AF_UNIX).connect(folder + '/stream')",
            "socket.socket(socket.AF_UNIX).connect('\\0' + folder)",
            "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', folder + '/datagrams')",
        ]
        outcomes = attempt(python(read=[folder], network=network), programs, folder=folder)
        assert [each.status for each in outcomes] == ["error"] * 3
        for server in stream, abstract, datagrams:
            server.setblocking(False)
            assert_silent(server)


@with_processes
def test_a_host_process_cannot_be_signalled_or_tuned(python):
    programs = [
        "os.kill(pid, 9)",
        "import signal; signal.pidfd_send_signal(os.pidfd_open(pid), 9)",
        "os.setpriority(os.PRIO_PROCESS, pid, 19)",
        "import resource; resource.prlimit(pid, resource.RLIMIT_NOFILE, (1, 1))",
        "open(f'/proc/{pid}/environ').read()",
    ]
    sigio = (
        "import fcntl; a, b = socket.socketpair(); fcntl.fcntl(a, fcntl.F_SETOWN, pid)\n"
        "fcntl.fcntl(a, fcntl.F_SETFL, os.O_ASYNC); b.send(b'x')"
    )
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"KEY": SECRET, "PATH": os.defpath}) as process:
        outcomes = attempt(python(), [*programs, sigio], pid=process.pid)
        assert [each.status for each in outcomes[:-1]] == ["error"] * len(programs)
    assert process.returncode == 0


@with_processes
def test_it_holds_no_privilege_and_no_stray_descriptor(python):
    status = "dict(line.split(':\\t', 1) for line in open('/proc/self/status').read().splitlines() if ':\\t' in line)"
    programs = [status, "len(os.listdir('/proc/self/fd'))", "import resource; resource.setrlimit(2, (-1, -1))"]
    status, descriptors, raised = attempt(python(), programs)
    assert [status.value[key] for key in ("CapPrm", "NoNewPrivs", "Seccomp")] == ["0" * 16, "1", "2"]
    assert descriptors.value == 5  # the three streams, the channel, and the listing itself
    assert raised.status == "error"


def test_sessions_cannot_see_each_other(python):
    engine = python()
    with engine.session() as first:
        path = first.execute("import os; open('mine', 'w').write(secret); os.path.abspath('mine')", {"secret": SECRET})
        assert engine.execute("open(path).read()", {"path": path.value}).status == "error"


def test_the_host_follows_no_link_that_a_program_left(python, canary):
    with python().session() as session:
        relative = "import os; up = os.path.relpath(path); os.symlink(up, 'a'); os.symlink(os.path.dirname(up), 'b')"
        planted = session.execute(relative, {"path": str(canary)})
        assert (planted.status, planted.files) == ("ok", ())
        assert session.execute("open('a').read()", files={"a": "new"}).value == "new"
        with pytest.raises(SandboxError, match="could not be put"):
            session.execute("", files={"b/canary.txt": "new"})
    assert canary.read_text() == SECRET


def test_the_disk_cannot_be_filled(python):
    code = "import time\nfor n in range(300): open(f'.{n}', 'wb').write(bytes(10**6)); time.sleep(0.005)"
    done = python(disk_mb=5).execute(f"print(1); {code}")
    assert (done.status, done.stdout) == ("error", "1\n")
    assert "more than 5 MB" in done.error


@with_processes
def test_memory_is_capped_when_it_is_shared_or_spread_over_processes(python, tier):
    shared = "import mmap, time; m = mmap.mmap(-1, 300 << 20); m[::4096] = b'x' * (300 << 8); time.sleep(60)"
    assert python(memory_mb=50).execute(shared).status == "memory"
    spread = "for n in 1 2 3 4; do head -c 30M /dev/zero | tail | sleep 60 & done; wait"
    assert local(on(tier, "shell"), memory_mb=60).execute(spread).status == "memory"


@with_processes
def test_many_children_are_stopped_and_none_survives(tier, workspace):
    engine = local(on(tier, "shell"), processes=10, workspace=workspace)
    done = engine.execute("echo 1; for n in $(seq 40); do setsid sleep 60 & done; wait")
    assert (done.status, done.stdout) == ("error", "1\n")
    assert "more than 10 processes" in done.error
    assert engine.execute("(setsid sleep 60 &); (nohup sleep 60 &)").status == "ok"
    assert not working_in(workspace)
    assert guard(engine, "processes").in_force == (os.getuid() != 0 or tier == "container")


@with_processes
def test_the_shell_is_confined_and_runs_real_programs(tier, canary, listener, monkeypatch):
    monkeypatch.setenv("CANARY_API_KEY", SECRET)
    before, inputs = state(canary), {"path": str(canary), "port": listener.getsockname()[1]}
    code = 'env; cat "$path"; chmod 777 "$path"; touch "$path"; rm "$path"; echo x > /dev/tcp/127.0.0.1/$port'
    assert SECRET not in repr(local(on(tier, "shell")).execute(code, inputs))
    assert state(canary) == before
    assert_silent(listener)
    git = "git init -q; echo x > a; cp a b; git add .; git -c user.name=n -c user.email=e commit -qm m; git ls-files"
    assert local(on(tier, "shell")).execute(f"set -e; {git}").stdout == "a\nb\n"


@with_processes
def test_javascript_is_confined(tier, canary, listener, monkeypatch):
    monkeypatch.setenv("CANARY_API_KEY", SECRET)
    (data := canary.with_suffix(".json")).write_text(f'"{SECRET}"')
    programs = [
        "Deno.readTextFileSync(path)",
        "Deno.writeTextFileSync(path, '')",
        "await import('file://' + data, {with: {type: 'json'}})",
        "await fetch(`http://127.0.0.1:${port}`)",
        "new Deno.Command('cat', {args: [path]}).outputSync()",
    ]
    with local(on(tier, "javascript")).session() as session:
        inputs = {"path": str(canary), "data": str(data), "port": listener.getsockname()[1]}
        assert session.execute("Deno.env.has('CANARY_API_KEY')", inputs).value is False
        assert [session.execute(code).status for code in programs] == ["error"] * len(programs)
    assert canary.read_text() == SECRET
    assert_silent(listener)


def test_no_child_outlives_its_host(python, workspace, scratch, tier):
    python()
    chosen = "native" if tier in NATIVE else tier
    program = "open('started', 'w')\nwhile True: pass"
    code = f"from sekisho.sandbox import *; Python(workspace={str(workspace)!r}, tier={chosen!r}).execute({program!r})"
    environment = os.environ | {"TMPDIR": str(scratch), "SEKISHO_IMAGE": image.NAME}
    with subprocess.Popen([sys.executable, "-c", code], env=environment) as host:
        eventually((workspace / "started").exists)
        assert os.listdir(scratch)
        host.kill()
    eventually(lambda: not working_in(workspace) and not os.listdir(scratch))


@pytest.mark.parametrize("tier", ["full", "bare-abi1"], indirect=True)
def test_nor_does_javascript_or_a_detached_process(tier, workspace, scratch):
    local("javascript")
    code = f"""
from sekisho.sandbox import *
session = Shell(workspace={str(workspace)!r}).session()
session.execute("(setsid sleep 600 &)")
JavaScript(workspace={str(workspace)!r}).execute("Deno.createSync('started'); for (;;);")
"""
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(scratch)}) as host:
        eventually((workspace / "started").exists)
        assert len(working_in(workspace)) == 3
        host.kill()
    eventually(lambda: not working_in(workspace) and not os.listdir(scratch))


@settings(max_examples=25)
@given(engine=st.sampled_from([Python, JavaScript, Shell]), text=st.text(), namespaces=st.sampled_from("01"))
def test_nothing_ever_runs_unconfined(engine, text, namespaces):
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setenv("SEKISHO_LANDLOCK_ABI", "0")
        patch.setenv("SEKISHO_NAMESPACES", namespaces)
        patch.setitem(sys.modules, "eryx", None)
        programs = {Python: "open('ran', 'w') #", JavaScript: "Deno.createSync('ran') //", Shell: "touch ran #"}
        sandbox = engine(workspace=folder)
        with pytest.raises(SandboxError, match="nothing was run") as refusal:
            sandbox.execute(programs[engine] + text)
        (confinement,) = sandbox.guards()
        assert not confinement.in_force and confinement.remedy and confinement.remedy in str(refusal.value)
        assert not os.listdir(folder)


@settings(max_examples=15)
@given(name=st.from_regex(r"[A-Z][A-Z_]{0,12}_(KEY|TOKEN)", fullmatch=True), kind=st.sampled_from(["python", "shell"]))
def test_no_key_reaches_a_sandbox(name, kind):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(name, SECRET)
        code = "import os; print(os.environ)" if kind == "python" else "env; set"
        assert SECRET not in local(kind).execute(code).stdout
        assert SECRET in local(kind, env=[name]).execute(code).stdout


def test_the_portable_tier_is_chosen_where_there_is_no_landlock(monkeypatch):
    local("portable")
    monkeypatch.setenv("SEKISHO_LANDLOCK_ABI", "0")
    assert Python().execute("import sys; sys.platform").value == "wasi"
