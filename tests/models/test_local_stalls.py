"""An engine that stalls, and a machine that is too small, with real processes and a stand-in for the engine."""

import json
import shutil
import struct
import sys
import time

import pytest

from sekisho.models import Local, ModelError
from sekisho.models.local import capacity, child, engine, prepare
from tests.models.talk import HELLO
from tests.models.templates import PLAIN

pytest.importorskip("mistralrs", reason="the extra 'local' is not installed")

# It answers "Hi", unless it reaches the stage that the file `stall` names. There it sleeps or spins, once.
STAND_IN = """
import shutil, time
from pathlib import Path
from types import SimpleNamespace

ChatCompletionRequest = dict
Which = SimpleNamespace(Plain=SimpleNamespace)

def reach(stage):
    order = Path(__file__).with_name("stall")
    if order.exists() and stage in (words := order.read_text().split()):
        order.unlink()
        while True:
            time.sleep(0 if "spinning" in words else 600)

def chunk(text, finish=None):
    choice = SimpleNamespace(delta=SimpleNamespace(content=text), finish_reason=finish)
    return SimpleNamespace(choices=[choice], usage=SimpleNamespace(completion_tokens=2))

class Runner:
    def __init__(self, which, in_situ_quant=None, **options):
        reach("quantising" if in_situ_quant else "loading")
        if in_situ_quant:
            shutil.copytree(which.model_id, Path(which.write_uqff).parent, dirs_exist_ok=True)

    def tokenize_text(self, *_):
        return [1, 2, 3]

    def send_chat_completion_request(self, request):
        reach("reading")
        yield chunk("H")
        reach("writing")
        yield chunk("i", "stop")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A model for the stand-in. The watchdog's minute passes in about a second."""
    (tmp_path / "mistralrs.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(child, "TICK", 0.015)
    (folder := tmp_path / "model").mkdir()
    files = {"config": {}, "tokenizer": {"added_tokens": []}, "tokenizer_config": {"chat_template": PLAIN}}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", 2) + b"{}")
    return folder


@pytest.mark.parametrize(
    ("stage", "doing"),
    [
        ("quantising", "being quantised"),
        ("loading", "loading"),
        ("reading", "reading a prompt of 3 tokens"),
        ("writing", "writing a reply"),
    ],
)
def test_a_stalled_engine_is_announced_then_ended_and_the_next_request_works(folder, caplog, stage, doing):
    folder.with_name("stall").write_text(stage)
    model = Local(folder)
    with pytest.raises(ModelError, match=f"stalled while {doing}: its process did no work .* Try again"):
        model.complete(HELLO)
    assert f"is still {doing}" in caplog.text
    assert model.complete(HELLO).text == "Hi"


def test_an_engine_that_spins_is_ended_too(folder, monkeypatch):
    monkeypatch.setattr(engine, "_SILENCE", 80)
    folder.with_name("stall").write_text("reading spinning")
    with pytest.raises(ModelError, match="its process made no progress"):
        Local(folder).complete(HELLO)


def test_an_engine_with_nothing_to_do_has_not_stalled(folder, capfd):
    model = Local(folder)
    model.complete(HELLO)
    assert "Quantising" in (said := capfd.readouterr().err) and "Loading" in said
    folder.with_name("stall").write_text("loading")  # So a second process could not answer.
    time.sleep(80 * child.TICK)
    assert model.complete(HELLO).text == "Hi"


def test_damaged_weights_are_explained(folder):
    (folder / "model.safetensors").write_bytes(b"<html>Not found</html>")
    with pytest.raises(ModelError, match="a file is damaged"):
        Local(folder).complete(HELLO)


def test_a_full_disk_is_found_before_any_work(folder, monkeypatch):
    with (folder / "model.safetensors").open("ab") as file:
        file.truncate(200_000_000)
    usage = shutil.disk_usage(folder)._replace(free=100_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(ModelError, match=r"needs about 0.3 GB on the disk of .*cache.*0.1 GB is free.*XDG_CACHE_HOME"):
        Local(folder).complete(HELLO)


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/app", {"pod/memory.max": "400000000", "pod/memory.stat": "anon 100000000\nfile 250000000"}),
        ("0::/", {"memory.max": "400000000", "memory.stat": "anon 100000000"}),
        (
            "4:memory:/outside",
            {"memory/memory.limit_in_bytes": "400000000", "memory/memory.stat": "total_rss 100000000"},
        ),
    ],
    ids=["a parent's", "a container's", "version 1"],
)
def test_a_cgroups_limit_counts_when_preparing_and_when_loading(folder, tmp_path, monkeypatch, membership, files):
    prepare.quantised(str(folder), "Q4K")
    unlimited = {"pod/app/memory.max": "max", "pod/app/memory.stat": "anon 1", "membership": f"1:cpu:/\n{membership}"}
    for name, text in (files | unlimited).items():
        (file := tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    monkeypatch.setattr(capacity, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(capacity, "_MEMBERSHIP", tmp_path / "cgroup" / "membership")
    for quantization, refusal in [("Q4K", "Cannot load"), ("Q6K", "Cannot use")]:
        with pytest.raises(ModelError, match=f"{refusal} .* of memory, and 0.3 GB is free"):
            Local(folder, quantization=quantization).complete(HELLO)
