"""A real terminal: a tmux server of the test's own, whose screen can be read."""

import os
import shlex
import subprocess
import sys
import time


class Terminal:
    def __init__(self, socket):
        self._tmux = ["tmux", "-u", "-f", os.devnull, "-S", str(socket)]

    def _do(self, *arguments, stdin=None):
        environment = os.environ | {"LC_ALL": "C.UTF-8", "SHELL": "/bin/sh"}
        environment.pop("COLUMNS", None)
        command = [*self._tmux, *arguments]
        return subprocess.run(command, env=environment, input=stdin, capture_output=True, text=True, check=True).stdout

    def start(self, *arguments, width=80, height=30):
        command = shlex.join([sys.executable, "-m", "sekisho", *map(str, arguments)])
        script = f'trap : INT; {command}; echo "[exit $?]"; read -r _'
        self._do("new-session", "-d", "-x", str(width), "-y", str(height), script)
        return self

    def close(self):
        subprocess.run([*self._tmux, "kill-server"], capture_output=True)

    def screen(self, *flags):
        """All that has been on it, what scrolled off too."""
        return self._do("capture-pane", "-p", "-S", "-", *flags).rstrip()

    def title(self):
        return self._do("display-message", "-p", "#{pane_title}")

    def until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition(screen := self.screen()):
            assert "[exit " not in screen, f"It ended, at:\n{screen}"
            assert time.monotonic() < deadline, f"Gave up waiting, at:\n{screen}"
            time.sleep(0.05)
        return screen

    def sees(self, text, times=1):
        return self.until(lambda screen: screen.count(text) >= times)

    def ready(self):
        """Wait for an empty prompt."""
        return self.until(lambda screen: screen.endswith("\n>"))

    def type(self, text):
        self._do("send-keys", "-l", text)

    def press(self, *keys):
        self._do("send-keys", *keys)

    def paste(self, text):
        self._do("load-buffer", "-", stdin=text)
        self._do("paste-buffer", "-p")

    def enter(self, text):
        self.type(text)
        self.press("Enter")

    def say(self, text):
        """Enter a prompt, and wait until it has been taken."""
        self.ready()
        self.type(text)
        before = self.until(lambda screen: screen.count("\n>") and not screen.endswith("\n>")).count("\n")
        self.press("Enter")
        self.until(lambda screen: screen.count("\n") > before)
