"""`sekisho serve` as a process that a test can kill."""

import os
import subprocess
import sys
from pathlib import Path

from tests.journal.servers import free_port
from tests.serve.shop import do

ROOT = Path(__file__).parents[2]
TOKEN = "a-token-for-tests"
PAY_FROM_CODE = do("python", code="pay(7)\npay(500)")  # The second pauses inside the program.


def environment(folder, **more):
    own = {name: value for name, value in os.environ.items() if not name.startswith("SEKISHO_")}
    return own | {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)]), "XDG_DATA_HOME": str(folder), **more}


class Server:
    def __init__(self, folder, *arguments, token=TOKEN):
        self.folder, self._token, port = folder, token, free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._arguments = ["serve", "--agent", "tests.serve.teller:agent", "--port", str(port), *arguments]

    def __enter__(self):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "sekisho", *self._arguments],
            cwd=self.folder,
            env=environment(self.folder, SEKISHO_TOKEN=self._token),
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self.process.stdout.readline() == f"Serving on {self.url}\n"
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def restart(self):
        """With SIGKILL, unless it has ended already."""
        self.__exit__()
        self.__enter__()

    @property
    def paid(self):
        books = self.folder / "books"
        return [int(line) for line in books.read_text().split()] if books.exists() else []
