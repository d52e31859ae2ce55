"""Where a model's quantised form is kept."""

import hashlib
import importlib.metadata
import os
import re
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
            "safetensors files, or a repository such as HuggingFaceTB/SmolLM3-3B."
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
