"""doctor and lint."""

import json
from pathlib import Path

from tests.cli.samples import BANK


def test_doctor_tries_each_sandbox_and_contacts_no_model(sekisho, server):
    ran = sekisho("doctor", "--json")
    checks = {(part, check["name"]): check for part, listed in ran.json.items() for check in listed}
    assert ran.code == 0 and server.requests == []
    assert all(checks[each]["in_force"] for each in [("python", "runs"), ("python", "network"), ("shell", "runs")])
    assert all(check["in_force"] or check["remedy"] for check in checks.values())


def test_doctor_fails_with_the_remedies_for_a_missing_key_and_a_broken_journal(sekisho, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    Path("notes.txt").write_text("These are not runs.")
    ran = sekisho("doctor", "--model", "anthropic:claude", "--journal", "notes.txt")
    assert ran.code == 1 and "Set ANTHROPIC_API_KEY" in ran.out and "is not a Sekisho journal" in ran.out
    monkeypatch.delenv("GEMINI_API_KEY", raising=False)
    assert "Set GEMINI_API_KEY" in sekisho("doctor", "--model", "gemini:gemini-2.5-flash").out


def test_lint_passes_a_sound_agent(sekisho):
    ran = sekisho("lint", BANK, "--tokens")
    assert ran.code == 0 and "  statements\n0 findings in 2 tools" in ran.out


def test_lint_names_every_place_of_a_finding_and_its_fix(sekisho):
    schema = {"type": "object", "properties": {"data": {"type": "string"}}}
    names = ["get_alpha", "get_beta", "get_gamma", "get_delta"]
    Path("tools.json").write_text(json.dumps([{"name": name, "inputSchema": schema} for name in names]))
    ran = sekisho("lint", "tools.json")
    findings = sekisho("lint", "tools.json", "--json").json["findings"]
    assert ran.code == 1 and ran.out.count("Fix: ") == len(findings)
    assert all(f"{name}.data" in ran.out for name in names)
    assert sekisho("lint", "tools.json", *(f"--ignore={finding['rule']}" for finding in findings)).code == 0
