"""From a hub model or a folder to the quantised folder that the engine loads."""

import json
import os
import shutil
import struct
import sys
from pathlib import Path

import msgspec

from sekisho.errors import require
from sekisho.models.errors import ModelError
from sekisho.models.local import capacity, child, parts
from sekisho.models.local.weights import JOINER, cache_folder
from sekisho.transcript import Record


class Download(Record, frozen=True):
    folder: str
    missing_bytes: int


def quantised(source: str, quantization: str) -> Path:
    """The folder that the engine loads. Once it exists, neither the network nor the original is touched."""
    folder = cache_folder(source, quantization)
    try:
        if not folder.exists():
            _make_once(source, quantization, folder)
    except (ModelError, OSError) as error:
        raise ModelError(f"Cannot use the model {source}: {error}") from error
    except (ValueError, KeyError, struct.error) as error:
        raise ModelError(f"Cannot use the model {source}: a file is damaged ({error}). Fetch it again.") from error
    return folder


def _make_once(source: str, quantization: str, target: Path) -> None:
    """Make `target` appear whole or not at all. Of several processes, one does the work and the others wait."""
    filelock = require("filelock", "local")
    target.parent.mkdir(parents=True, exist_ok=True)
    lock, scratch = filelock.FileLock(f"{target}.lock"), Path(f"{target}.partial")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        _say(f"Waiting for another process, which is preparing {source}.")
        lock.acquire()
    try:
        if not target.exists():
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            original = _original(source, quantization, scratch)
            made = _quantise(source, original, quantization, scratch)
            _adapt_tokenizer(made / "tokenizer.json")
            (made / "templates.json").write_text(json.dumps(_templates(original)), "utf-8")
            made.rename(target)
            _say(f"Loading {source}.")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()


def _original(source: str, quantization: str, scratch: Path) -> Path:
    """The folder of the published model. All that can rule the model out is checked before its weights are fetched."""
    found = Download(source, 0) if os.path.isabs(source) else _download(source, "settings")
    folder = Path(found.folder)
    _check_settings(folder)
    original_bytes = found.missing_bytes + sum(file.stat().st_size for file in parts.weight_files(folder))
    if not original_bytes:
        raise _not_in_layout("*.safetensors")
    config = json.loads((folder / "config.json").read_bytes())
    weights = original_bytes / (4 if config.get("dtype", config.get("torch_dtype")) == "float32" else 2)
    quantised_bytes = weights * capacity.BITS_PER_WEIGHT[quantization] / 8
    capacity.check_memory(max(capacity.memory_to_run(quantised_bytes), parts.memory_for_one(weights, config)))
    # The quantised parts and their joined form lie side by side for a moment, and each part has the embeddings.
    capacity.check_disk([(folder, found.missing_bytes), (scratch, 3 * quantised_bytes)])
    if found.missing_bytes:
        _say(f"Downloading {source} ({capacity.size(found.missing_bytes)}). This is done once.")
        folder = Path(_download(source, "weights").folder)
    return folder


def _download(repository: str, what: str) -> Download:
    remedy = "Check the network and try again."
    has_bar = what == "weights" and os.isatty(2)
    activity = child.Activity("downloading", float("inf"), idle_limit=600, remedy=remedy, shows_progress=has_bar)
    return msgspec.json.decode(child.run(activity, "download.py", repository, what), type=Download)


def _check_settings(folder: Path) -> None:
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        if not (folder / name).exists():
            raise _not_in_layout(name)
    if "default" not in _templates(folder):
        raise ModelError("it has no chat template. Name its instruction-tuned version.")


def _not_in_layout(missing: str) -> ModelError:
    return ModelError(f"it has no {missing}. Name a model in the Hugging Face safetensors layout (not GGUF).")


def _templates(folder: Path) -> dict[str, str]:
    """A model's chat templates by name, from whichever of the hub's three layouts it uses."""
    if (file := folder / "chat_template.jinja").exists():
        return {"default": file.read_text("utf-8-sig")}
    found = json.loads((folder / "tokenizer_config.json").read_bytes()).get("chat_template") or []
    return {"default": found} if isinstance(found, str) else {entry["name"]: entry["template"] for entry in found}


def _quantise(source: str, original: Path, quantization: str, scratch: Path) -> Path:
    def run_engine(model: Path, into: Path) -> Path:
        into.mkdir()
        child.run(child.Activity("being quantised"), "quantise.py", model, quantization, into)
        return into

    _say(f"Quantising {source} to {quantization}. This is done once.")
    plan, done = parts.plan(original), []
    if not plan:
        return run_engine(original, scratch / "whole")
    for number, layers in enumerate(plan, 1):
        _say(f"  part {number} of {len(plan)}")
        parts.cut(original, layers, scratch / "part")
        done.append((layers, run_engine(scratch / "part", scratch / str(number))))
        shutil.rmtree(scratch / "part")
    parts.join(original, done, scratch / "whole")
    return scratch / "whole"


def _adapt_tokenizer(file: Path) -> None:
    """Make the tokenizer drop `JOINER` after it has looked for control tokens, and add no tokens of its own.

    The engine takes only strings. With this, a control token's name that has `JOINER` inside it is read as exactly
    the plain text that it spells.
    """
    tokenizer = json.loads(file.read_bytes())
    drop = {"type": "Replace", "pattern": {"String": JOINER}, "content": ""}
    own = tokenizer.get("normalizer")
    steps = own.get("normalizers", [own]) if own else []
    tokenizer["normalizer"] = {"type": "Sequence", "normalizers": [drop, *steps]}
    tokenizer["post_processor"] = None
    for token in tokenizer["added_tokens"]:
        token["normalized"] = False
    file.write_text(json.dumps(tokenizer), "utf-8")


def _say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
