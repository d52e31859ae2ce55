import codecs
import os
import subprocess
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sekisho import DefinitionError, ToolError
from sekisho.testing import call
from sekisho.toolkit import Workspace
from tests.toolkit.conftest import git

TEXT = "name = 'café'\nsize = 1\n\nend = True\n"
FORMS = {
    "plain": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "no final newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("save", FORMS.values(), ids=FORMS)
def test_a_file_is_read_searched_and_changed_in_the_form_it_was_saved_in(use, root, save):
    (file := root / "a.py").write_bytes(save(TEXT))
    assert use("read_file", path="a.py").text == "1\tname = 'café'\n2\tsize = 1\n3\t\n4\tend = True"
    assert use("search_files", pattern="^name.*'$|^size = 1$").text == "a.py:1:name = 'café'\na.py:2:size = 1"
    assert use("edit_file", path="a.py", old="'café'\nsize = 1", new="'café'\nnew = 0\nsize = 2").status == "ok"
    assert file.read_bytes() == save(TEXT.replace("size = 1", "new = 0\nsize = 2"))


@pytest.mark.parametrize("form", ["crlf", "bom", "utf-16-le"])
def test_rewriting_keeps_the_mark_and_line_endings(use, root, form):
    (root / "a.py").write_bytes(FORMS[form](TEXT))
    assert use("write_file", path="a.py", content="x\ny\n").text == "Replaced a.py: 2 lines."
    assert (root / "a.py").read_bytes() == FORMS[form]("x\ny\n")


@settings(max_examples=60)
@given(st.lists(st.tuples(st.text("aé 関\t\x0c\u2028", min_size=1), st.sampled_from(["\n", "\r\n", "\r"]))), st.data())
def test_an_edit_changes_no_other_byte(tmp_path_factory, lines, data):
    at = data.draw(st.integers(0, len(lines)))
    head, tail = ("".join(map("".join, part)) for part in (lines[:at], lines[at:]))
    root = tmp_path_factory.mktemp("edit")
    (root / "f").write_bytes(f"{head}OLD{tail}".encode())
    as_seen = [part.replace("\r\n", "\n").replace("\r", "\n") for part in (head, tail)]
    Workspace(root).edit_file("f", "OLD".join(as_seen), "NEW".join(as_seen))
    after = (root / "f").read_bytes().decode()
    assert after == f"{head}NEW{tail}"


def test_another_encoding_is_named_and_then_kept(use, root):
    (root / "a.txt").write_bytes("one\n関所\n".encode("cp932"))
    for name, args in {"read_file": {}, "edit_file": {"old": "one", "new": "1"}, "write_file": {"content": ""}}.items():
        assert "not utf-8: line 2 has the byte 0x8a" in use(name, path="a.txt", **args).text
    assert use("search_files", pattern="one").text.endswith("not utf-8: a.txt]")
    assert use("search_files", pattern="関", encoding="cp932").text == "a.txt:2:関所"
    assert "cannot hold '😀'" in use("edit_file", path="a.txt", old="関", new="😀", encoding="cp932").text
    use("edit_file", path="a.txt", old="関所", new="番所", encoding="cp932")
    assert (root / "a.txt").read_bytes() == "one\n番所\n".encode("cp932")
    assert "not a text encoding" in use("read_file", path="a.txt", encoding="zlib").text


def test_an_edit_that_would_respell_other_characters_is_refused(use, root):
    (root / "a.txt").write_bytes(data := b"one \x87\x90")  # cp932 has this sign twice.
    assert "other bytes too" in use("edit_file", path="a.txt", old="one", new="1", encoding="cp932").text
    assert (root / "a.txt").read_bytes() == data


def test_a_stray_nul_does_not_hide_a_log(use, root):
    (root / "log").write_text("The disk was\0 full at noon.\n")
    assert use("search_files", pattern="full").text == "log:1:The disk was\0 full at noon."


def test_decomposed_text_is_found(use, root):
    (root / "a.txt").write_text(unicodedata.normalize("NFD", "ガイド\né\n"))
    assert use("search_files", pattern="ガイド").text.startswith("a.txt:1:")
    use("edit_file", path="a.txt", old="ガイド", new="guide")
    assert (root / "a.txt").read_text() == "guide\ne\u0301\n"


@pytest.mark.parametrize(
    ("old", "told"),
    [
        ("x = 1", "occurs 2 times in a.py, first at lines 1 and 3"),
        ("aa", "occurs 2 times"),
        ("    y = 2", "Line 2 is like its first line: '\\ty = 2'"),
        ("z", "Read it again"),
        ("new", "are the same"),
        ("", "at least 1 character"),
    ],
)
def test_an_edit_that_is_unclear_changes_nothing(use, root, old, told):
    (root / "a.py").write_text(text := "x = 1\n\ty = 2\nx = 1\naaa\n")
    result = use("edit_file", path="a.py", old=old, new="new")
    assert result.status == "error" and told in result.text
    assert (root / "a.py").read_text() == text


def test_replace_all_takes_both_texts_literally(use, root):
    (root / "a").write_text("a.b axb a.b")
    use("edit_file", path="a", old="a.b", new=r"\1\n", replace_all=True)
    assert (root / "a").read_text() == r"\1\n axb \1\n"


def test_permissions_are_kept_and_respected(use, root):
    (file := root / "run.sh").write_text("one")
    file.chmod(0o751)
    use("edit_file", path="run.sh", old="one", new="two")
    assert file.stat().st_mode & 0o777 == 0o751
    file.chmod(0o444)
    assert "read-only" in use("write_file", path="run.sh", content="three").text
    assert file.read_text() == "two" and os.listdir(root) == ["run.sh"]


def test_a_long_file_is_read_in_parts_with_nothing_missed(use, root):
    (root / "long").write_text("".join(f"{n:0>200}\n" for n in range(1, 501)))
    seen, start = [], 1
    while start:
        *lines, last = use("read_file", path="long", start=start).text.split("\n")
        start = int(last.rstrip(".]").partition("start=")[2] or 0)
        seen += lines if start else [*lines, last]
    assert seen == [f"{n}\t{n:0>200}" for n in range(1, 501)]
    assert use("read_file", path="long", start=501).text == "[The file has only 500 lines.]"


def test_what_is_not_a_text_file_is_named(use, root):
    (root / "folder").mkdir()
    (root / "blob").write_bytes(b"\x7fELF\0\0")
    (root / "chart.png").write_bytes(b"\x89PNG")
    os.mkfifo(root / "pipe")
    with open(root / "huge", "wb") as file:
        file.truncate(51 << 20)
    told = {"folder": "is a folder", ".": "is a folder", "blob": "binary", "pipe": "not a regular", "huge": "50 MB"}
    for path, text in told.items():
        assert text in use("read_file", path=path).text
        assert text in use("write_file", path=path, content="x").text
    assert "No such file" in use("read_file", path="gone").text
    assert "Not a directory" in use("write_file", path="blob/x", content="").text
    assert use("read_file", path="chart.png").files[0].data == b"\x89PNG"


def test_listing_and_searching_leave_out_what_git_ignores(use, root):
    git(root, "init")
    for path in ("a.py", "src/b.py", "src/deep/c.py", "src/d.txt", "build/e.py"):
        use("write_file", path=path, content="needle\n")
    (root / ".gitignore").write_text("build/\n")
    (root / "blob.py").write_bytes(b"needle\0")
    assert use("list_files", path="src").text.split() == ["src/b.py", "src/d.txt", "src/deep/"]
    assert use("list_files", glob="**/*.py").text.split() == ["a.py", "blob.py", "src/b.py", "src/deep/c.py"]
    assert use("list_files", glob="src/**/*.py").text.split() == ["src/b.py", "src/deep/c.py"]
    assert use("search_files", pattern="(?i)NEEDLE", glob="*.py").text.split() == [
        f"{path}:1:needle" for path in ("a.py", "src/b.py", "src/deep/c.py")
    ]
    assert use("search_files", pattern="needle", path="build").text == "build/e.py:1:needle"
    assert use("search_files", pattern="needle", path="build/e.py").text == "build/e.py:1:needle"


def test_finding_nothing_comes_with_advice_and_finding_much_is_cut(use, root):
    (root / "a").write_text("x\n" * 1000)
    assert "proves little" in use("search_files", pattern="y").evaluation
    assert "wider glob" in use("list_files", glob="*.rs").evaluation
    result = use("search_files", pattern="x")
    assert not result.evaluation and "more than these 200" in result.text


def test_no_pattern_can_freeze_a_search(use, root):
    (root / "a").write_text("a" * 5000 + "!")
    assert use("search_files", pattern="^(a+)+$").text == "Nothing found."
    assert "not valid: unclosed group" in use("search_files", pattern="f(").text


@pytest.mark.parametrize("length", [5, 300, 5000])
def test_the_diff_is_exactly_what_the_call_then_does(workspace, use, root, tmp_path, length):
    before = "".join(f"line {n}\n" for n in range(length)) + "last"
    for folder in (root, tmp_path):
        (folder / "a").write_text(before)
    content = before.replace("line 2\n", "two\nmore\n").replace("last", "end\n")
    for name, args in [
        ("write_file", {"path": "a", "content": content}),
        ("edit_file", {"path": "a", "old": "line 4\n", "new": ""}),
        ("write_file", {"path": "new/b", "content": "fresh\n"}),
    ]:
        subprocess.run(["git", "apply"], input=workspace.diff(call(name, **args)).encode(), cwd=tmp_path, check=True)
        assert use(name, **args).status == "ok"
        assert (root / args["path"]).read_text() == (tmp_path / args["path"]).read_text()


def test_diff_of_other_and_failing_calls(workspace, root):
    assert workspace.diff(call("shell", command="ls")) == ""
    with pytest.raises(ToolError, match="No such file"):
        workspace.diff(call("edit_file", path="a", old="x", new="y"))
    with pytest.raises(DefinitionError, match="not a folder"):
        Workspace(root / "missing")


def test_a_search_doubts_only_a_file_that_it_could_not_decode(use, root):
    (root / "valid.txt").write_text("x \ufffd")
    (root / "latin.txt").write_bytes(b"caf\xe9")
    assert use("search_files", pattern="x").text.endswith("not utf-8: latin.txt]")
