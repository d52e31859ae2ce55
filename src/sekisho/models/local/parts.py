"""Cutting a model into smaller models of a few layers each, and joining their quantised forms.

The engine holds all that it quantises as 32-bit floats: 13 GB for a model of 3 billion parameters. It quantises each
tensor by itself, so doing a few layers at a time gives the same bytes. Its output, UQFF, is safetensors too.
"""

import json
import re
import shutil
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sekisho.transcript import Record

PART_BYTES = 1_000_000_000  # Of the original's layers, in one part.
_LAYER = re.compile(r"(?<=\.layers\.)\d+(?=\.)")
_CHUNK = 1 << 24


class Tensor(Record, frozen=True):
    dtype: str
    shape: list[int]
    file: Path
    offset: int
    size: int


def weight_files(original: Path) -> list[Path]:
    """Some models come with a second, consolidated copy of their weights."""
    return [file for file in original.glob("*.safetensors") if not file.name.startswith("consolidated")]


def plan(original: Path) -> list[range]:
    """The layers of each part. It is empty for a model that is small, or whose layers are not all alike."""
    config = json.loads((original / "config.json").read_bytes())
    layers: dict[int, dict[str, Tensor]] = {}
    for name, tensor in _read(weight_files(original)).items():
        if (layer := _layer(name)) is not None:
            layers.setdefault(layer, {})[_renumbered(name, -layer)] = tensor
    shapes = [{name: tensor.shape for name, tensor in layer.items()} for layer in layers.values()]
    are_alike = len(layers) == config.get("num_hidden_layers") and all(each == shapes[0] for each in shapes)
    if not layers or not are_alike or "quantization_config" in config:
        return []
    step = max(1, PART_BYTES // sum(tensor.size for tensor in layers[0].values()))
    parts = [range(first, min(first + step, len(layers))) for first in range(0, len(layers), step)]
    return parts if len(parts) > 1 else []


def memory_for_one(weights: float, config: dict[str, Any]) -> float:
    """What quantising a part of a model with so many weights takes. Every part has the embeddings."""
    embeddings: int = config.get("vocab_size", 0) * config.get("hidden_size", 0)
    return 4 * min(weights, PART_BYTES / 2 + embeddings) + 1e9


def cut(original: Path, layers: range, into: Path) -> None:
    """Write a model that has only these layers, numbered from 0."""
    into.mkdir()
    for file in [*original.glob("*.json"), *original.glob("*.jinja")]:
        if not file.name.endswith(".index.json"):
            shutil.copyfile(file, into / file.name)
    config = json.loads((original / "config.json").read_bytes())
    for key, value in config.items():
        if isinstance(value, list) and len(value) == config["num_hidden_layers"]:  # A setting for each layer.
            config[key] = value[layers.start : layers.stop]
    (into / "config.json").write_text(json.dumps(config | {"num_hidden_layers": len(layers)}), "utf-8")
    tensors = _read(weight_files(original))
    kept = (name for name in tensors if _layer(name) in (None, *layers))
    _write({_renumbered(name, -layers.start): tensors[name] for name in kept}, into / "model.safetensors")


def join(original: Path, parts: Sequence[tuple[range, Path]], into: Path) -> None:
    """Make one model of the folders that the engine wrote for the parts."""
    shutil.copytree(parts[0][1], into, ignore=shutil.ignore_patterns("*.uqff", "uqff_report.json"))
    shutil.copyfile(original / "config.json", into / "config.json")
    for pattern, name in (("*.uqff", "model-0.uqff"), ("residual.safetensors", "residual.safetensors")):
        tensors = {
            _renumbered(key, layers.start): tensor
            for layers, folder in parts
            for key, tensor in _read(folder.glob(pattern)).items()
        }
        _write(tensors, into / name)


def _layer(name: str) -> int | None:
    return int(found[0]) if (found := _LAYER.search(name)) else None


def _renumbered(name: str, shift: int) -> str:
    return _LAYER.sub(lambda layer: str(int(layer[0]) + shift), name, count=1)


# A safetensors file is the length of a JSON header, the header, and the tensors' bytes. The format's own library
# needs a tensor framework for bfloat16, and would hold a whole file in memory to write it.
def _read(files: Iterable[Path]) -> dict[str, Tensor]:
    tensors = {}
    for file in sorted(files):
        with file.open("rb") as source:
            (length,) = struct.unpack("<Q", source.read(8))
            header = json.loads(source.read(min(length, _CHUNK)))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            tensors[name] = Tensor(entry["dtype"], entry["shape"], file, 8 + length + start, end - start)
    return tensors


def _write(tensors: dict[str, Tensor], file: Path) -> None:
    header, end = {}, 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [end, end + tensor.size]}
        end += tensor.size
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with file.open("wb") as target:
        target.write(struct.pack("<Q", len(encoded)) + encoded)
        for tensor in tensors.values():
            with tensor.file.open("rb") as source:
                source.seek(tensor.offset)
                for done in range(0, tensor.size, _CHUNK):
                    target.write(source.read(min(_CHUNK, tensor.size - done)))
