"""What is public stays for good, so no change to it may pass unnoticed."""

import runpy
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_public_surface_is_the_one_in_the_reference():
    written = runpy.run_path(str(ROOT / "scripts" / "reference.py"))["page"]()
    assert written == (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), (
        "Run scripts/reference.py and read the diff of docs/api.md. Names and parameters may be added, never removed."
    )
