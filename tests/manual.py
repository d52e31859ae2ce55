"""Running the examples in a page of the manual, today's or a release's."""

import re
import subprocess
import sys

BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def program(page):
    """The page's examples as one program, each on the line that it has in the page, so that tracebacks point there."""
    text, source = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        if not block[1]:
            source += "\n" * (text.count("\n", 0, block.start(2)) - source.count("\n")) + block[2]
    return source


def assert_examples_run(page, folder):
    script = folder / "page.py"
    script.write_text(program(page), encoding="utf-8")
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
