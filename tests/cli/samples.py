from pathlib import Path

BANK = str(Path(__file__).with_name("bank.py"))
HOSTILE = "\x1b[2J\x1b]0;title\x07\x9b1m\rgone\u202egnp.exe [red]x[/red] :smile:"
SPELLED = r"\x1b[2J\x1b]0;title\x07\x9b1m\rgone\u202egnp.exe [red]x[/red] :smile:"
