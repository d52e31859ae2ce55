"""The examples in each release's manual run, unchanged, against today's code.

A release's folder holds its docs/api.md and each of its pages that has examples. The copies are never edited, and their
names end in .txt so that ruff does not format them.
"""

from pathlib import Path

import pytest

from tests.manual import assert_examples_run

PAGES = sorted(page for page in Path(__file__).parent.glob("*/*.md.txt") if page.name != "api.md.txt")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.stem}")
def test_the_examples_run(page, tmp_path):
    assert_examples_run(page, tmp_path)
