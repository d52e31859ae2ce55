"""Images and PDFs: which ones a model is shown, what it is told of the rest, and what they may cost."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sekisho import Agent, Budget, Harness, SekishoError, tool
from sekisho.models import ContextLengthError, files
from sekisho.sandbox import Python
from sekisho.testing import ScriptedModel, call, replay
from sekisho.transcript import Call, File, Reply, Started, ToolResult, User
from tests.models.samples import image, packed_pdf, pdf
from tests.models.server import FORMATS, failure


def sent(server, file):
    return base64.b64encode(file.data).decode() in json.dumps(server.bodies[-1])


@pytest.mark.parametrize("kind", FORMATS)
async def test_a_pdf_reaches_the_model_from_a_prompt_and_a_result(server, kind):
    first, second = pdf(1), pdf(2, "annex.PDF")
    messages = [User("Read.", (first,)), Reply(calls=(Call("a", "fetch"),)), ToolResult("a", "Here.", files=(second,))]
    await server.model(kind).acomplete(messages)
    assert sent(server, first) and sent(server, second)
    assert json.dumps(server.bodies[0]).count("application/pdf") == 2 and "annex.PDF" in json.dumps(server.bodies[0])


@pytest.mark.parametrize(
    ("kind", "file", "reason"),
    [
        ("llama", pdf(), "this model cannot be shown it"),
        ("anthropic", pdf(101), "it has more than 100 pages"),
        ("responses", File("report.pdf", pdf().data + b"trailer <</Encrypt 9 0 R>>"), "it is encrypted"),
        ("chat", File("report.pdf", b"%PDF" + bytes(20_000_000)), "it is larger than 20 MB"),
    ],
)
async def test_the_model_is_told_why_a_pdf_was_left_out(server, kind, file, reason):
    model = server.model(kind)
    await model.acomplete([User("Read.", (file,))])
    assert f"report.pdf was left out: {reason}" in json.dumps(server.bodies[0])
    assert not sent(server, file) and model.file_tokens(file) is None


async def test_a_pdf_that_the_server_rejects_costs_no_image(server):
    server.will(failure(400, "messages.0.content.1.pdf.source.base64.data: The PDF specified was not valid."))
    await server.model("anthropic").acomplete([User("Read.", (document := pdf(), picture := image(9, 9)))])
    assert sent(server, picture) and not sent(server, document)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.png", {}),
        ("a.gif", {}),
        ("a.jpg", {"comment": b"\xff\xc0 no frame"}),
        ("a.jpg", {"progressive": True}),
        ("a.webp", {}),
        ("a.webp", {"lossless": True}),
        ("a.webp", {"mode": "RGBA"}),
    ],
)
async def test_only_the_image_that_is_too_large_for_anthropic_is_left_out(server, name, options):
    fitting, wide, tall = (image(*size, name, **options) for size in ((8000, 2), (8001, 2), (2, 8001)))
    await server.model("anthropic").acomplete([User("Look.", (fitting, wide, tall))])
    assert [sent(server, each) for each in (fitting, wide, tall)] == [True, False, False]
    assert json.dumps(server.bodies[0]).count("longer than 8,000 pixels") == 2


@pytest.mark.parametrize(
    ("make", "count", "kept"),
    [(lambda n: image(2001 + n, 1), 22, 20), (lambda n: image(1 + n, 1), 102, 100), (lambda n: pdf(40 + n), 3, 2)],
)
async def test_the_oldest_files_make_way_when_anthropic_would_take_no_more(server, make, count, kept):
    attached = [make(n) for n in range(count)]
    await server.model("anthropic").acomplete([User("Look.", (file,)) for file in attached])
    assert [sent(server, file) for file in attached] == [False] * (count - kept) + [True] * kept
    assert json.dumps(server.bodies[0]).count("no room for more files") == count - kept


def test_a_pdf_is_priced_by_its_pages_however_they_are_stored(server):
    model, page = server.model("anthropic"), b"<</Type/Page/Parent 2 0 R>>"
    one = model.file_tokens(pdf(1))
    assert (
        model.file_tokens(pdf(7)) == model.file_tokens(packed_pdf(page * 3 + b"<</Type/Pages>>", page * 4)) == 7 * one
    )
    assert model.file_tokens(File("named.pdf", b"Not one.")) is model.file_tokens(File("a.csv", b"%PDF")) is None


def test_a_pdf_is_unpacked_only_so_far(monkeypatch):
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 1100)
    assert files.page_count(packed_pdf(b"/Type/Page " * 5000, b"/Type/Page ")) == 100


@given(st.sampled_from([b"\x89PNG", b"\xff\xd8", b"GIF8", b"RIFF", b"%PDF/Type/ObjStm stream\n"]), st.binary())
def test_a_damaged_file_is_measured_without_an_error(start, rest):
    assert files.longest_side(File("a.png", start + rest)) >= 0 and files.page_count(File("a.pdf", start + rest)) >= 1


def test_an_image_is_dearer_on_gpt_4o_mini(server):
    usual, dear = (server.model(name=name).file_tokens(image(9, 9)) for name in ("gpt-4o", "gpt-4o-mini"))
    assert usual < 10_000 and dear == 2833 + 8 * 5667


def test_an_agent_takes_a_pdf_only_if_its_model_or_a_sandbox_can_read_it(server):
    assert Agent([server.model("responses"), server.model("llama")]).run("Read.", files=[pdf()]).output == "OK"
    assert "input_file" in json.dumps(server.bodies[0]) and "sandbox" not in json.dumps(server.bodies[0])
    with pytest.raises(SekishoError, match=r"PDF that qwen3 cannot be shown.*only a sandbox"):
        Agent(server.model("llama")).run("Read.", files=[pdf()])


@pytest.mark.parametrize(
    ("kind", "name", "file", "status"),
    [
        ("anthropic", None, pdf(1), "done"),
        ("anthropic", None, pdf(3), "exhausted"),
        ("llama", None, pdf(3), "done"),
        ("chat", "gpt-4o", image(9, 9), "done"),
        ("chat", "gpt-4o-mini", image(9, 9), "exhausted"),
    ],
)
def test_a_budget_reserves_what_a_file_can_cost_on_this_model(server, kind, name, file, status):
    agent = Agent(server.model(kind, name), tools=[Python()], budget=Budget(tokens=20_000))
    assert agent.run("Read.", files=[file]).status == status and len(server.bodies) == (status == "done")


def test_a_pdf_that_overflows_the_window_is_left_to_the_sandbox(server):
    server.will(*[failure(400, "prompt is too long")] * 2)
    model, document = server.model("anthropic", context_window=200_000), pdf(90)
    with pytest.raises(ContextLengthError):
        Agent(model).run("Read.", files=[document])
    assert Agent(model, tools=[Python()]).run("Read.", files=[document]).output == "OK"
    assert not sent(server, document) and "is in the sandbox" in json.dumps(server.bodies[-1])


@pytest.mark.parametrize("kind", FORMATS)
def test_a_request_that_is_refused_for_its_bytes_loses_old_images_and_no_text(server, kind):
    photos = [image(300 + number, 300, f"photo{number}.png", compress_level=0) for number in range(5)]
    agent = Agent(server.model(kind))
    for number, photo in enumerate(photos[:3]):
        agent.run(f"Fact {number}.", files=[photo], thread="t")
    server.will(failure(413, "Request Entity Too Large"))
    for number in 3, 4:  # The second time, nothing has to be refused.
        result = agent.run(f"Fact {number}.", files=[photos[number]], thread="t")
        assert result.output == "OK" and all(f"Fact {each}." in json.dumps(server.bodies[-1]) for each in range(number))
        assert sent(server, photos[number]) and sent(server, photos[number - 1]) and not sent(server, photos[0])
        assert "Left out, to keep the request small: photo0.png" in json.dumps(server.bodies[-1])
        assert replay(agent, result.transcript) is None
    assert len(server.bodies) == 6


def test_a_prompt_whose_own_images_are_too_many_bytes_is_an_error_and_the_thread_goes_on(server):
    agent = Agent(server.model())
    server.will(failure(413, "Request Entity Too Large"))
    with pytest.raises(ContextLengthError, match=r"It had shot.png. Send a new prompt with fewer"):
        agent.run("Look.", files=[photo := image(300, 300, compress_level=0)], thread="t")
    assert agent.run("Never mind.", thread="t").output == "OK"
    assert len(server.bodies) == 2 and not sent(server, photo)


def test_the_model_is_told_of_each_file_in_the_sandbox_whatever_a_hook_makes_of_the_prompt(tmp_path):
    class Shout(Harness):
        def before_prompt(self, prompt, ctx):
            return prompt.upper()

    (tmp_path / "taken.txt").write_text("The user's own.")
    attached = [File("in\nvoic\udce9.csv", b"a,b\n"), image(9, 9), File("taken.txt", b"Other."), File("../up.txt", b"")]
    model = ScriptedModel(call("look"), "Fine.")
    look = tool(lambda: "Seen.", name="look", summary="Look.", effect="read")
    agent = Agent(model, tools=[Python(workspace=tmp_path), look], harness=[Shout()])
    result = agent.run("Is this right?", files=attached)
    prompt, *remarks = model.requests[0].messages[0].text.splitlines()
    assert prompt == "IS THIS RIGHT?" and model.requests[1].messages[0] is model.requests[0].messages[0]
    assert all(json.dumps(file.name) in remark for file, remark in zip(attached, remarks, strict=True))
    assert ["not copied" in remark for remark in remarks] == [False, False, True, True]
    assert replay(agent, result.transcript) is None


def test_a_run_of_format_1_whose_pdf_was_neither_named_nor_counted_replays_as_it_was(server):
    def as_in_format_1(entry):
        changes = {Started: {"format": 1}, User: {"remark": ""}}.get(type(entry), {})
        return entry.replace(**changes)

    agent = Agent(server.model("llama"), tools=[Python()], budget=Budget(tokens=20_000))
    recorded = [as_in_format_1(entry) for entry in agent.run("Read.", files=[pdf(9)]).transcript]
    assert replay(agent.replace(model=server.model("anthropic")), recorded) is None
