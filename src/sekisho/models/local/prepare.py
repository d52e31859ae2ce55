"""The script that turns a hub model or a folder into the quantised folder that the engine loads.

It is a process of its own, so that Ctrl-C stops it at once and the memory that quantising takes is given back. It
imports nothing from Sekisho. Progress goes to stderr, and the reason for a failure to stdout.
"""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

WANTED = ["*.safetensors", "*.json", "*.jinja"]
UNWANTED = ["*/*", "consolidated*"]  # Other copies of the same weights.


def prepare(source: str, quantization: str, target: Path, joiner: str) -> None:
    """Make `target` appear whole or not at all. Of several processes, one does the work and the others wait."""
    from filelock import FileLock

    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if target.exists():
            return
        original = Path(source) if os.path.isabs(source) else download(source)
        check(original)
        partial = Path(f"{target}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        print(f"Quantising {source} to {quantization}. This is done once.", file=sys.stderr, flush=True)
        quantise(original, quantization, partial)
        adapt_tokenizer(partial / "tokenizer.json", joiner)
        (partial / "templates.json").write_text(json.dumps(templates(original)), "utf-8")
        # Prompts reach the engine already rendered.
        (partial / "verbatim.jinja").write_text("{{ messages[0].content }}", "utf-8")
        partial.rename(target)


def download(repository: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=WANTED, ignore_patterns=UNWANTED))
    except Exception as error:
        raise ValueError(
            "it is no folder, and could not be downloaded. Check the name and the network; a gated model needs "
            f"HF_TOKEN. The hub's client said: {error}"
        ) from error


def check(folder: Path) -> None:
    for pattern in ("config.json", "tokenizer.json", "tokenizer_config.json", "*.safetensors"):
        if not any(folder.glob(pattern)):
            raise ValueError(f"it has no {pattern}. Name a model in the Hugging Face safetensors layout (not GGUF).")
    if "default" not in templates(folder):
        raise ValueError("it has no chat template. Name its instruction-tuned version.")


def templates(folder: Path) -> dict[str, str]:
    """A model's chat templates by name, from whichever of the hub's three layouts it uses."""
    if (file := folder / "chat_template.jinja").exists():
        return {"default": file.read_text("utf-8-sig")}
    found = json.loads((folder / "tokenizer_config.json").read_bytes()).get("chat_template") or []
    return {"default": found} if isinstance(found, str) else {entry["name"]: entry["template"] for entry in found}


def quantise(original: Path, quantization: str, into: Path) -> None:
    import mistralrs

    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # The engine draws bars of its own.
    which = mistralrs.Which.Plain(model_id=str(original), write_uqff=str(into / "model.uqff"))
    mistralrs.Runner(which, in_situ_quant=quantization, token_source="none")  # type: ignore[arg-type]


def adapt_tokenizer(file: Path, joiner: str) -> None:
    """Make the tokenizer drop `joiner` after it has looked for control tokens, and add no tokens of its own.

    The engine takes only strings. With this, a control token's name that has `joiner` inside it is read as exactly
    the plain text that it spells.
    """
    tokenizer = json.loads(file.read_bytes())
    drop = {"type": "Replace", "pattern": {"String": joiner}, "content": ""}
    own = tokenizer.get("normalizer")
    steps = own.get("normalizers", [own]) if own else []
    tokenizer["normalizer"] = {"type": "Sequence", "normalizers": [drop, *steps]}
    tokenizer["post_processor"] = None
    for token in tokenizer["added_tokens"]:
        token["normalized"] = False
    file.write_text(json.dumps(tokenizer), "utf-8")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        prepare(sys.argv[1], sys.argv[2], Path(sys.argv[3]), chr(int(sys.argv[4])))
    except BaseException as error:  # A panic in the engine is no Exception.
        print(error)
        sys.exit(1)
