"""fuzz, on the example in its page of the manual."""

import runpy
import sys
import textwrap
from pathlib import Path

import pytest

from tests.manual import BLOCK

PAGE = (Path(__file__).parents[2] / "docs" / "fuzzing.md").read_text(encoding="utf-8")
SHOP, GUARD = (block[2] for block in list(BLOCK.finditer(PAGE))[:2])


@pytest.fixture
def write_shop(folder, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source=SHOP):
        sys.modules.pop("shop", None)
        Path("shop.py").write_text(source)

    yield write
    sys.modules.pop("shop", None)


def test_the_printed_test_fails_until_the_rule_is_fixed(sekisho, write_shop, capsys):
    write_shop(SHOP.replace("        return", "        print('Noise.')\n        return"))
    ran = sekisho("fuzz", "shop.py", "--run-tools")
    assert ran.code == 1 and "yen were refunded." in ran.err
    Path("test_shop.py").write_text(ran.out)
    with pytest.raises(AssertionError, match="yen were refunded"):
        runpy.run_path("test_shop.py")["test_the_invariant_holds"]()

    old_guard = SHOP[SHOP.index("    def within_limit") : SHOP.index("    return Agent")]
    write_shop(SHOP.replace(old_guard, textwrap.indent(GUARD, "    ")))
    runpy.run_path("test_shop.py")["test_the_invariant_holds"]()
    capsys.readouterr()
    ran = sekisho("fuzz", "shop.py:fuzzer", "--run-tools", "--attempts", 10, "--json")
    assert (ran.code, ran.json["attempts"], ran.json["never_fired"], ran.json["test"]) == (0, 10, [], "")
    assert not Path("../data").exists()


def test_the_printed_test_imports_a_file_whose_name_is_no_identifier(sekisho, folder):
    Path("my-shop.py").write_text(SHOP)
    Path("test_shop.py").write_text(sekisho("fuzz", "my-shop.py", "--run-tools").out)
    with pytest.raises(AssertionError, match="yen were refunded"):
        runpy.run_path("test_shop.py")["test_the_invariant_holds"]()


def test_nothing_is_imported_without_consent(sekisho, write_shop):
    write_shop("raise SystemError")
    ran = sekisho("fuzz", "shop.py")
    assert ran.code == 2 and "--run-tools" in ran.err


def test_mistakes_name_their_cause_and_place(sekisho, write_shop):
    write_shop(SHOP.replace("sum(bank.refunds) <=", "bank.total <="))
    ran = sekisho("fuzz", "shop.py", "--run-tools")
    assert ran.code == 1 and "invariant= raised AttributeError" in ran.err and "shop.py, line" in ran.err
    ran = sekisho("fuzz", "shop.py:make_agent", "--run-tools")
    assert ran.code == 2 and "Fuzzer(backend=" in ran.err


def test_a_reference_that_leads_nowhere_speaks_of_fuzzers(sekisho, write_shop):
    write_shop(f"{SHOP}\nagent = make_agent(FakeBank())")
    assert "Its fuzzers: fuzzer." in sekisho("fuzz", "shop.py:fuzer", "--run-tools").err
    for missing in ("shpo.py", "shpo"):
        assert "Name the fuzzer as" in sekisho("fuzz", missing, "--run-tools").err


def test_a_rule_that_crashes_is_an_error_and_a_tool_that_does_is_only_listed(sekisho, write_shop):
    write_shop(SHOP.replace("ctx.deny", "ctx.dney").replace("bank.refunds.append(yen)", "pass"))
    ran = sekisho("fuzz", "shop.py", "--run-tools", "--attempts", 5, "--json")
    (caught,) = ran.json["exceptions"]
    assert (ran.code, ran.json["ok"], caught["source"], caught["is_rule"]) == (1, False, "refund.within_limit", True)

    write_shop(SHOP.replace("bank.refunds.append(yen)", "raise KeyError('x') from None"))
    ran = sekisho("fuzz", "shop.py", "--run-tools", "--attempts", 5)
    assert (ran.code, ran.out) == (0, "") and "The tool refund raised" in ran.err and "shop.py, line" in ran.err
