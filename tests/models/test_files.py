"""Images and PDFs: which ones a model is shown, what it is told of the rest, and what they may cost."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sekisho.models import files
from sekisho.transcript import Call, File, Reply, ToolResult, User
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
