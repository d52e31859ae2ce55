"""How often `sekisho code` asks in a scripted bug fix of 30 steps. It needs tmux.

    python -m benchmarks.questions [SRC]

SRC is the src folder of another checkout to measure. The script uses the read-only shell, where one is offered, for
each command that changes nothing, so this measures the product and not a model's choices.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from sekisho import Call
from sekisho.testing import call
from tests.cli.server import Server
from tests.cli.terminal import Terminal

FILES = {
    "prices.py": "def discounted(yen, percent):\n    return yen - yen * percent // 10\n",
    "cart.py": "from prices import discounted\n\n"
    "def total(items, percent):\n    return discounted(sum(items[1:]), percent)\n",
    "test_cart.py": "from cart import total\n\ndef test_total():\n    assert total([100, 100], 10) == 180\n",
    "CHANGES.md": "# Changes\n",
    ".gitignore": "__pycache__\n",
}
HABITS: dict[str, Callable[[str], bool]] = {
    "yes to each": lambda offer: False,
    "always, but never for every command": lambda offer: "lways for shell" not in offer,
    "always, wherever it is offered": lambda offer: True,
}
TESTS = "python -m pytest -q"
NEW_TEST = "from prices import discounted\n\ndef test_half():\n    assert discounted(200, 50) == 100\n"


def script(reader: str) -> list[Call | str]:
    def look(command: str) -> Call:
        return call(reader, command=command)

    return [
        call("list_files"),
        look("git status --short"),
        look("git log --oneline | head"),
        look(TESTS),
        call("read_file", path="test_cart.py"),
        call("read_file", path="cart.py"),
        look("grep -rn discounted --include=*.py ."),
        call("read_file", path="prices.py"),
        look("python -c 'import prices; print(prices.discounted(200, 10))'"),
        look("git blame prices.py"),
        call("edit_file", path="prices.py", old="// 10", new="// 100"),
        look(f"{TESTS} test_cart.py"),
        look("python -c 'import cart; print(cart.total([100, 100], 0))'"),
        call("search_files", pattern="items"),
        look("sed -n 1,10p cart.py"),
        call("edit_file", path="cart.py", old="items[1:]", new="items"),
        look(f"{TESTS} -x"),
        look("ls -la"),
        call("write_file", path="test_prices.py", content=NEW_TEST),
        look(f"{TESTS} test_prices.py"),
        look("python -m ruff check --no-cache ."),
        call("shell", command="python -m ruff format ."),
        look("cat CHANGES.md"),
        call("edit_file", path="CHANGES.md", old="# Changes\n", new="# Changes\n\nTotals are right again.\n"),
        look("git diff"),
        look(TESTS),
        call("shell", command="git add -A && git -c user.name=A -c user.email=a@example.com commit -qm 'Fix totals'"),
        look("git status --short"),
        look("git show --stat"),
        "Fixed.",
    ]


def questions(scratch: Path, reader: str, takes_always: Callable[[str], bool]) -> int:
    """The user answers `always` where it is offered and they take it, and otherwise yes."""
    (project := scratch / "project").mkdir()
    os.chdir(project)
    for name, text in FILES.items():
        Path(name).write_text(text)
    setup = "git init -q && git add . && git -c user.name=A -c user.email=a@example.com commit -qm First"
    subprocess.run(setup, shell=True, check=True)
    with Server() as server:
        server.says(*script(reader))
        os.environ.update(OPENAI_BASE_URL=server.url, XDG_DATA_HOME=str(scratch), XDG_CONFIG_HOME=str(scratch))
        terminal, asked = Terminal(scratch / "tmux").start("code", "Fix it.", "-m", "chat:script", width=150), 0
        try:
            while "[exit" not in (screen := terminal.until(lambda screen: screen.endswith(("[l]ater:", "]")))):
                offer = screen.splitlines()[-1]
                terminal.enter("a" if "[a]lways" in offer and takes_always(offer) else "y")
                terminal.until(lambda now, before=screen: now != before)  # type: ignore[misc]
                asked += 1
        finally:
            terminal.close()
    assert "[exit 0]" in screen and "30 steps" in screen and screen.count("2 passed") == 1, screen
    return asked


def main() -> None:
    source = Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parents[1] / "src").resolve()
    os.environ["PYTHONPATH"] = str(source)
    is_offered = "read_only_shell" in (source / "sekisho/cli/coder.py").read_text()
    for habit, always in HABITS.items():
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{habit}: {questions(Path(scratch), 'read_only_shell' if is_offered else 'shell', always)}")


if __name__ == "__main__":
    main()
