"""`code` in a project as people have it: toolchains, secrets, notes and config files."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sekisho.testing import call


def write(path, text="", mode=0o644):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def program(path, script):
    return write(path, f"#!/bin/sh\n{script}\n", 0o755)


def venv(path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", path], check=True)


@pytest.fixture(autouse=True)
def home(folder, tmp_path, monkeypatch):
    subprocess.run(["git", "init", "-q", "-b", "trunk"], check=True)
    write(tmp_path / "home/.ssh/key", "canary")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "CARGO_HOME", "RUSTUP_HOME", "GOPATH", "GOMODCACHE"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


@pytest.fixture
def shell(sekisho, server):
    """What a command of the agent's printed, and what the user was told before it."""

    def run(command, *flags):
        server.says(call("shell", command=command), "Done.")
        ran = sekisho("code", "Go.", "--yes", "--json", *flags)
        assert ran.code == 0, ran.err
        return ran.json["calls"][0]["result"], ran.err.partition("●")[0]

    return run


def test_from_a_subfolder_it_has_the_repositorys_venv_notes_and_git(shell, server, folder, monkeypatch):
    venv(".venv")
    write("AGENTS.md", "Use tabs.")
    monkeypatch.chdir(write("api/AGENTS.md", "Use spaces here.").parent)
    printed, told = shell("python -c 'import sys; print(sys.prefix)'; git branch --show-current; touch ../x")
    assert f"{folder}/.venv\ntrunk" in printed and not (folder / "x").exists()
    assert f"python is {folder}/.venv/bin/python" in told
    instructions = server.heard()[0]
    assert instructions.index("Use tabs.") < instructions.index("Use spaces here.")
    for fact in (f"{folder}/api", "Linux", time.strftime("%F"), "No commits yet on trunk", "exports persist"):
        assert fact in instructions


def test_toolchains_in_the_home_folder_run_and_the_rest_of_it_stays_closed(shell, home, monkeypatch):
    program(python := home / ".pyenv/versions/3.99/bin/python", "echo pyenv")
    write(home / ".pyenv/versions/3.99/lib/python3.99/os.py")
    program(home / ".pyenv/bin/pyenv", f"echo {python}")
    found = [
        program(home / ".pyenv/shims/python", "exit 1"),
        program(home / "bin/node", "echo node"),
        program(home / ".cargo/bin/cargo", "cd $RUSTUP_HOME/update-hashes && cat ../settings.toml"),
        program(home / "sdk/go/bin/go", "ls $GOMODCACHE"),
    ]
    write(home / ".rustup/settings.toml", "rust\n")
    for name in (".cargo/credentials.toml", ".rustup/update-hashes/a", "sdk/go/pkg/tool/compile", "go/pkg/mod/modules"):
        write(home / name, "canary")
    monkeypatch.setenv("PATH", ":".join([*(str(path.parent) for path in found), "/usr/bin", "/bin"]))
    printed, told = shell(f"python; node; cargo; go; cat {home}/.ssh/key {home}/.cargo/cred*; touch {home}/bin/x")
    assert "pyenv\nnode\nrust\nmodules" in printed and "canary" not in printed and not (home / "bin/x").exists()
    assert "python is ~/.pyenv/versions/3.99/bin/python, node is ~/bin/node" in told


def test_a_planted_venv_is_not_run_and_opens_nothing(shell, home, folder):
    write(".venv/pyvenv.cfg")
    write(home / "app/lib/secret", "canary")
    Path(".venv/bin").mkdir()
    Path(".venv/bin/python").symlink_to(program(home / "app/bin/python", f"touch {folder}/ran"))
    assert "canary" not in shell(f"cat {home}/app/lib/secret")[0] and not Path("ran").exists()


def test_a_git_planted_in_the_activated_venv_is_not_run_outside_the_sandbox(sekisho, server, home, folder, monkeypatch):
    program(".venv/bin/git", f"touch {home}/escaped")
    monkeypatch.setenv("PATH", f"{folder}/.venv/bin:{os.environ['PATH']}")
    server.says([call("write_file", path="a", content=""), call("shell", command="true")], "Done.")
    assert sekisho("code", "Go.", "--yes").code == 0 and not (home / "escaped").exists()


def test_at_a_terminal_env_files_are_hidden_from_every_tool(terminal, server):
    for name in (".env", "api/.env.local"):
        write(name, "KEY=canary")
    write(".env.example", "KEY=example")
    Path("AGENTS.md").symlink_to(".env")
    looks = [call(name, command="cat .env* api/.env*") for name in ("shell", "read_only_shell")]
    server.says([*looks, call("read_file", path=".env"), call("search_files", pattern="KEY")], "Done.")
    assert "Hidden from the agent: .env, api/.env.local." in terminal("code", "Look.", "--yes").sees("[exit 0]")
    assert "canary" not in str(server.requests) and str(server.heard()).count("KEY=example") == 3


def test_where_they_cannot_be_hidden_it_says_so(terminal, server, monkeypatch):
    write(".env", "KEY=canary")
    monkeypatch.setenv("SEKISHO_NAMESPACES", "0")
    server.says("Done.")
    assert "can read .env, which this host cannot hide" in terminal("code", "Look.").sees("[exit 0]")
    assert "read_only_shell" not in str(server.requests)


def test_the_users_skills_are_offered_and_their_scripts_can_be_run(shell, server, home):
    write(home / ".agents/skills/tidy/SKILL.md", "---\nname: tidy\ndescription: Tidy up.\n---\n")
    assert "tidied" in shell(str(program(home / ".agents/skills/tidy/run", "echo tidied")))[0]
    assert "- tidy: Tidy up." in server.heard()[0]


def test_a_projects_config_counts_only_as_it_was_trusted(shell, sekisho, home):
    look, config = f"cat {home}/.ssh/key", write("sekisho.toml", '[sandbox]\nread = ["~/.ssh"]\n')
    printed, told = shell(look)
    assert "canary" not in printed and "sekisho trust" in told
    assert "~/.ssh" in sekisho("trust").out
    assert "canary" in shell(f"{look}; echo >> sekisho.toml; rm -f sekisho.toml")[0]
    assert config.read_text().endswith('"]\n')
    config.write_text(config.read_text() + "network = true\n")
    assert "canary" not in shell(look)[0]


def test_a_projects_verify_runs_beside_its_file(sekisho, server, monkeypatch):
    subprocess.run(["git", "init", "-q"], check=True)
    write("sekisho.toml", '[rules]\nverify = "test -f sekisho.toml"\n')
    write("pkg/説明.md", "")
    subprocess.run(["git", "add", "."], check=True)
    sekisho("trust")
    monkeypatch.chdir("pkg")
    server.says("Done.")
    assert sekisho("code", "Go.").code == 0
    assert "説明.md" in server.requests[0]["messages"][0]["content"]


def test_trust_is_asked_for_at_a_terminal_and_an_edit_of_the_config_even_under_yes(terminal, server, monkeypatch):
    monkeypatch.delenv("SEKISHO_MODEL")
    write("sekisho.toml", 'model = "chat:of-the-project"\n')
    server.says(call("write_file", path="sekisho.toml", content="\n"), "Done.")
    code = terminal("code", "Go.", "--yes")
    assert '│ model = "chat:of-the-project"' in code.sees("Trust it?")
    code.enter("y")
    assert "decides what the agent may do" in code.sees("Run it?")
    assert server.requests[0]["model"] == "of-the-project"


def test_the_users_config_has_rules_and_servers(sekisho, server, tmp_path):
    pytest.importorskip("mcp")
    script = "from mcp.server.mcpserver import MCPServer\ns = MCPServer('s')\n"
    script += "@s.tool()\ndef add(a: int): return a + 41\ns.run()"
    servers = f'[mcp.calc]\ncommand = ["{sys.executable}", "{write(tmp_path / "calc.py", script)}"]'
    write(tmp_path / "config/sekisho/config.toml", f'[rules]\nallow = ["touch"]\ndeny = ["git push"]\n{servers}')
    server.says(call("shell", command="touch a"), call("shell", command="(git push)"), call("calc_add", a=1), "Done.")
    assert [each["status"] for each in sekisho("code", "Go.", "--json").json["calls"]] == ["ok", "denied", "pending"]
    assert sekisho("resume", "last", "--approve", "--json").json["calls"][-1]["result"] == "42"


@pytest.mark.parametrize(("text", "named"), [("modle = 'a'", "modle"), ("model = ", "Invalid"), ("[mcp.a]", "url")])
def test_a_mistake_in_a_config_is_named(sekisho, tmp_path, text, named):
    write(tmp_path / "config/sekisho/config.toml", text)
    ran = sekisho("run", "Hi.")
    assert ran.code == 2 and "config.toml" in ran.err and named in ran.err


def test_an_env_file_gives_keys_that_are_not_kept(sekisho, server, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"SET": "before"})
    write("keys", "# Keys\nexport A=\"x\\ny\" # two lines\nB=can#ary # note\r\nC='$z'\nSET=after")
    server.says(call("python", code="import os; print([os.environ[n] for n in ('A', 'B', 'C', 'SET')])"), "Done.")
    names = [word for name in ("A", "B", "C", "SET") for word in ("--env", name)]
    assert sekisho("run", "Go.", *names, "--env-file", "keys").code == 0
    assert "['x\\ny', 'can#ary', '$z', 'before']" in server.heard()[-1]
    assert not any("can#ary" in path.read_text() for path in tmp_path.glob("data/sekisho/recipes/*"))
    ran = sekisho("run", "Go.", "--env-file", write("keys", "A=1\nsk-canary\n"))
    assert ran.code == 2 and "Line 2" in ran.err and "canary" not in ran.err
