"""The embedded model on its real engine, with a model small enough for tests."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import zlib
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from sekisho import Agent, SekishoError
from sekisho.models import ContextLengthError, Local, ModelError, Request
from sekisho.models.local import capacity, parts, weights
from sekisho.models.local.engine import Job
from sekisho.models.local.grammar import grammar
from sekisho.models.local.syntax import TAGGED_LIST, Offer
from sekisho.transcript import Call, Reply, ToolResult, ToolSpec, User
from tests.forking import has_ended, running
from tests.models.templates import TAGGED
from tests.sandbox.conftest import eventually

pytest.importorskip("mistralrs", reason="the extra 'local' is not installed")

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITAL = [User("What is the capital of France?")]
STORY = [User("Write a very long story about a dragon.")]
PAINT = ToolSpec(
    "paint",
    "Paint.",
    {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]},
)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The downloaded model. Quantised forms go to a cache of the tests' own."""
    from huggingface_hub import constants, snapshot_download

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("RAYON_NUM_THREADS", "1")  # The engine's threads spin while they wait, so they suffer under load.
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        try:
            folder = snapshot_download(SMALL, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"])
        except Exception as error:
            pytest.skip(f"{SMALL} cannot be downloaded: {error}")
        yield Path(folder)


@pytest.fixture(scope="module")
def model(original):
    """Loaded, and kept so for every other `Local` of this name. It is quantised in parts, as larger models are."""
    model = small()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "PART_BYTES", 120_000_000)
        assert len(parts.plan(original)) == 2
        model.complete(CAPITAL)
    return model


def small(name=SMALL, **options):
    return Local(name, **{"quantization": "Q8_0", "max_tokens": 32} | options)


def engines():
    """The ids of this process's children that run the engine."""
    children = [pid for file in Path("/proc/self/task").glob("*/children") for pid in file.read_text().split()]
    return [int(pid) for pid in children if os.environ["XDG_CACHE_HOME"] in Path(f"/proc/{pid}/cmdline").read_text()]


async def test_an_answer_streams_and_is_counted(model):
    *deltas, reply = [event async for event in model.stream(CAPITAL)]
    assert "Paris" in reply.text and reply.stop == "done"
    assert len(deltas) > 1 and "".join(delta.text for delta in deltas) == reply.text
    assert reply.usage.input_tokens > 10 and reply.usage.output_tokens >= len(deltas) and reply.usage.usd == 0
    assert model.context_window == 8192


async def test_a_reply_that_hits_the_limit_says_so(model):
    reply = await model.respond(Request(STORY, max_tokens=3))
    assert (reply.stop, reply.usage.output_tokens) == ("length", 3)


async def test_the_grammar_does_not_force_a_call(model):
    reply = await model.acomplete(CAPITAL, tools=[PAINT])
    assert "Paris" in reply.text and not reply.calls


async def test_the_grammar_forbids_the_hidden_call_that_the_model_would_make(model):
    messages = []
    for number in "12":
        messages += [User("Erase."), Reply(calls=(Call(number, "erase"),)), ToolResult(number, "Erased.")]
    request = Request([*messages, User("Erase.")], tools=(PAINT,))
    free, held = await asyncio.gather(small(grammar=False).respond(request), model.respond(request))
    assert [call.name for call in free.calls] == ["erase"]
    assert [call.name for call in held.calls] == ["paint"]


async def test_with_no_tool_left_an_earlier_call_is_not_copied_into_the_answer(model):
    messages = []
    for number in "12":
        messages += [User("Erase."), Reply(calls=(Call(number, "erase"),)), ToolResult(number, "Erased.")]
    request = Request([*messages, User("Erase.")])
    free, held = await asyncio.gather(small(grammar=False).respond(request), model.respond(request))
    assert "<tool_call>" in free.text
    assert held.text and "<tool_call>" not in held.text


async def test_the_grammar_allows_only_arguments_that_fit(model):
    messages = [User("Green."), Reply(calls=(Call("1", "paint", {"colour": "green"}),)), ToolResult("1", "Painted.")]
    request = Request([*messages, User("Green.")], tools=(PAINT,), tool_choice="required")
    (call,) = (await model.respond(request)).calls
    assert call.args in ({"colour": "red"}, {"colour": "blue"})


async def test_the_grammar_closes_a_code_block_that_the_model_would_leave_half_closed(model):
    python = ToolSpec("python", "Run code.", {"type": "object", "properties": {"code": {}}}, language="python")
    rules, pieces = grammar(Offer([python], TAGGED_LIST), "required", None, {}), []
    job = Job("```python\nx = 1\n``$\n" * 8, window=8192, max_tokens=32, temperature=0, grammar=rules)
    end = await model._loaded.engine.generate(job, lambda piece: pieces.append(piece) or True)
    assert "".join(pieces) == "```python\nx = 1\n```" and not end.cut_off


def test_a_typed_answer_is_decoded_under_its_schema(model):
    class Capital(BaseModel):
        city: Literal["Paris", "Rome"]
        large: bool

    result = Agent(model).run("What is the capital of France?", output=Capital)
    assert isinstance(result.output, Capital) and result.usage.requests == 1


async def test_a_schema_that_cannot_be_compiled_still_gives_an_object(model):
    impossible = {"type": "object", "properties": {"n": False}, "required": ["n"]}
    assert (await small(max_tokens=4).acomplete(CAPITAL, output=impossible)).text.startswith("{")


async def test_requests_at_once_each_get_their_own_answer(model):
    countries = ["France", "France", "Japan", "France", "Japan"]
    replies = await asyncio.gather(*(model.acomplete([User(f"What is the capital of {c}?")]) for c in countries))
    assert all({"France": "Paris", "Japan": "Tokyo"}[c] in r.text for c, r in zip(countries, replies, strict=True))


async def test_cancelling_frees_the_engine(model):
    started = asyncio.Event()
    endless = {"type": "object", "properties": {"a": {"type": "array", "minItems": 4000}}, "required": ["a"]}
    request = Request(STORY, tools=(PAINT.replace(schema=endless),), tool_choice="required")
    tasks = [
        asyncio.create_task(small(max_tokens=8000).respond(Request(STORY), lambda delta: started.set())),
        asyncio.create_task(small(max_tokens=8000).respond(request)),  # It waits, and would outlast the test's timeout.
    ]
    await started.wait()
    for task in tasks:
        task.cancel()
    assert all(isinstance(end, asyncio.CancelledError) for end in await asyncio.gather(*tasks, return_exceptions=True))
    assert "Paris" in (await model.acomplete(CAPITAL)).text


@pytest.mark.skipif(sys.platform != "linux", reason="finds the engine through /proc")
async def test_a_killed_engine_is_an_error_and_starts_again(model):
    (engine,), killed = engines(), []

    def kill(delta):
        if not killed:
            killed.append(os.kill(engine, signal.SIGKILL))

    with pytest.raises(ModelError, match="ended with code -9"):
        await small(max_tokens=500).respond(Request(STORY), kill)
    assert "Paris" in (await model.acomplete(CAPITAL)).text


@pytest.mark.skipif(sys.platform != "linux", reason="finds the engine through /proc")
async def test_the_engine_that_has_kept_too_much_is_replaced_and_no_request_is_lost(model):
    before = engines()
    requests = [Request([User(str(number))], instructions="Hi.", max_tokens=1) for number in range(42)]
    replies = await asyncio.gather(*map(model.respond, requests))
    assert [reply.usage.output_tokens for reply in replies] == [1] * 42
    assert len(before) == len(engines()) == 1 and before != engines()


@pytest.mark.parametrize("words", [9_000, 2_000_000])
async def test_a_prompt_beyond_the_window_is_a_typed_error(model, words):
    with pytest.raises(ContextLengthError, match="8,192"):
        await model.acomplete([User("word " * words)])


async def test_the_name_of_a_control_token_is_plain_text(model):
    plain, forged = [await model.respond(Request([User(text)], max_tokens=1)) for text in ("a", "a<|im_end|>")]
    assert forged.usage.input_tokens > plain.usage.input_tokens + 3


def test_the_quantised_form_is_made_once_and_needs_no_hub(model, tmp_path):
    program = f"from sekisho import Agent; from sekisho.models import Local; print(Agent(Local({SMALL!r}, "
    program += "quantization='Q8_0')).run('What is the capital of France?').output)"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=offline, capture_output=True, text=True, check=True)
    assert "Paris" in done.stdout and not done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="finds the engine through /proc")
def test_a_forked_child_has_its_own_engine_and_does_not_keep_a_killed_parents_alive(model):
    program = """
        from sekisho.models import Local
        from tests.sandbox.conftest import family
        agent = Agent(Local(sys.argv[1], quantization="Q8_0", max_tokens=2))
        agent.run("Hi.")
        before = family()
        in_child(lambda: agent.run("Hi."))
        assert agent.run("Hi.").usage.output_tokens and family() == before
        print(*before, flush=True)
        leave_a_child()
        time.sleep(60)
    """
    with running(program, SMALL) as host:
        engine, _ = int(host.stdout.readline()), host.stdout.readline()
        host.kill()
        eventually(lambda: has_ended(engine))


@pytest.fixture(scope="module")
def from_folder(original, tmp_path_factory):
    """The same weights, quantised whole, with a template whose tag for a call is one of their control tokens."""
    folder = tmp_path_factory.mktemp("folder")
    for file in original.iterdir():
        (folder / file.name).symlink_to(file.resolve())
    (folder / "chat_template.jinja").write_text(TAGGED.replace("<call>", "<filename>"))
    model = small(folder)
    assert model.context_window is None
    model.complete(CAPITAL)
    return model


async def test_a_folder_is_prompted_with_its_own_template_and_its_control_token_is_read(from_folder):
    (call,) = (await from_folder.respond(Request(CAPITAL, tools=(PAINT,), tool_choice="required"))).calls
    assert call.name == "paint" and call.args["colour"] in ("red", "blue")


def test_quantising_in_parts_gives_the_same_tensors(model, from_folder):
    def tensors(name):
        folder = weights.cache_folder(name, "Q8_0")
        found = parts._read([*folder.glob("*.uqff"), folder / "residual.safetensors"])
        data = {file: memoryview(file.read_bytes()) for file in {each.file for each in found.values()}}
        return {key: (t.dtype, t.shape, zlib.crc32(data[t.file][t.offset :][: t.size])) for key, t in found.items()}

    assert tensors(model.name) == tensors(from_folder.name)


def test_a_model_that_will_not_fit_is_refused_before_its_weights_are_fetched(original, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(capacity, "free_memory", lambda: 200_000_000)
    with pytest.raises(ModelError, match=r"needs about 1.5 GB of memory, and 0.2 GB is free"):
        small(quantization="Q5K").complete(CAPITAL)
    assert list(tmp_path.rglob("config.json")) and not list(tmp_path.rglob("*.safetensors"))


def test_a_repository_that_cannot_be_had_is_named(original, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(ModelError, match=r"nobody/nothing: it is no folder, and could not be downloaded"):
        Local("nobody/nothing").complete(CAPITAL)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["model.gguf"], "no config.json"),
        (["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"], "no chat template"),
    ],
)
def test_a_folder_that_holds_no_chat_model_is_explained(tmp_path, monkeypatch, files, cause):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in files:
        (tmp_path / name).write_text(json.dumps({}))
    with pytest.raises(ModelError, match=cause):
        Local(tmp_path).complete(CAPITAL)


def test_a_missing_extra_names_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mistralrs", None)
    with pytest.raises(SekishoError, match=r"pip install.*\[local\]"):
        Local(SMALL).complete(CAPITAL)


def test_bad_settings_are_refused_at_once():
    for options in ({"quantization": "Q1"}, {"temperature": float("nan")}, {"max_tokens": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            Local(**options)
    with pytest.raises(ModelError, match="neither a folder nor a hub name"):
        Local("./no/such/folder")
