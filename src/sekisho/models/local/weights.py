"""Where a model's quantised form is kept, and having it made."""

import hashlib
import importlib.metadata
import os
import re
import subprocess
import sys
import weakref
from pathlib import Path

from sekisho.models.errors import ModelError

JOINER = "\ufdd0"  # A noncharacter: Unicode sets these aside for a program's internal use.
LAYOUT = 1  # Of what `prepare.py` writes.


def locate(model: str) -> str:
    """The absolute path of a folder, or else the name of a hub repository."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return str(path.resolve())
    if path.is_file() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise ModelError(
            f"{model!r} is neither a folder nor a hub name. Name the folder that holds config.json and the "
            "safetensors files, or a repository such as HuggingFaceTB/SmolLM2-1.7B-Instruct."
        )
    return model


def cache_folder(source: str, quantization: str) -> Path:
    """Where the quantised form belongs. A new engine, or a change to a folder's files, gives a new place."""
    identity: list[object] = [source, LAYOUT, importlib.metadata.version("mistralrs")]
    if os.path.isabs(source):
        files = sorted(file for kind in ("safetensors", "json", "jinja") for file in Path(source).glob(f"*.{kind}"))
        identity += [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    return root / "sekisho" / "models" / f"{Path(source).name}-{quantization}-{digest}"


def quantised(source: str, quantization: str) -> Path:
    """The folder that the engine loads. Once it exists, neither the network nor the original is touched."""
    folder = cache_folder(source, quantization)
    if folder.exists():
        return folder
    with subprocess.Popen(
        [*script("prepare.py"), source, quantization, str(folder), str(ord(JOINER))],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        env=environment(),
    ) as process:
        kill = weakref.finalize(process, process.kill)  # Also at exit, which does not wait for this thread.
        reason = process.communicate()[0].decode(errors="replace").strip()
        kill.detach()
    if not folder.exists():
        raise ModelError(f"Cannot use the model {source}: {explain(reason, process.returncode)}")
    return folder


def script(name: str) -> list[str]:
    return [sys.executable, "-P", "-X", "utf8", str(Path(__file__).with_name(name))]


def environment() -> dict[str, str]:
    return {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "RUST_LOG": "off", "RUST_BACKTRACE": "0"}


def explain(last_words: str, exit_code: int | None) -> str:
    return last_words or f"its process ended with code {exit_code}. If memory ran out, name a smaller model."
