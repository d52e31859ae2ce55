"""Putting right a long number that a model has miscopied from a program's output, as its answer streams."""

import re
from decimal import Decimal

_WRITTEN = re.compile(r"(?<![\w.,])\d+(?:,\d+)*(?:\.\d+)?(?!\w)", re.ASCII)  # Its commas may be anywhere.
_PRINTED = re.compile(r"(?<![\w.])(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?!\w)", re.ASCII)  # Other commas part fields.
_UNFINISHED = re.compile(r"[\w.,]*\Z", re.ASCII)
_FEWEST_DIGITS = 6  # Before the point. Shorter numbers are copied well, and are alike by chance.
_MOST_DIGITS = 100
_MOST_PRINTED = 10  # In a longer list, the nearest number need not be the one that was meant.


class FigureChecker:
    """A number is miscopied if the model was never shown it, and it is one slip away from a single printed one.

    A slip is one digit dropped, added or changed. A change among the last three is none: it may be a sum or rounding.
    """

    def __init__(self, output: str, prompt: str) -> None:
        printed = {each for each in _PRINTED.findall(output) if _FEWEST_DIGITS <= len(_whole(each)) <= _MOST_DIGITS}
        self._printed = printed if len(printed) <= _MOST_PRINTED else set()
        self._shown = set(map(_whole, _PRINTED.findall(prompt))) if self._printed else set()
        self._held = ""

    def feed(self, piece: str, is_last: bool = False) -> str:
        """Take more text, and return the part in which every number is complete."""
        if not self._printed:
            return piece
        text = self._held + piece
        unfinished = None if is_last else _UNFINISHED.search(text)
        ready, self._held = (text[: unfinished.start()], unfinished[0]) if unfinished else (text, "")
        return _WRITTEN.sub(lambda number: self._corrected(number[0]), ready)

    def _corrected(self, written: str) -> str:
        whole = _whole(written)
        meant = [number for number in self._printed if _is_slip(whole, _whole(number))]
        if whole in self._shown or len(meant) != 1:
            return written
        exact = meant[0].replace(",", "").removesuffix(".0")
        return f"{Decimal(exact):,}" if "," in written else exact


def _whole(number: str) -> str:
    return number.partition(".")[0].replace(",", "")


def _is_slip(written: str, printed: str) -> bool:
    if len(written) == len(printed):
        changed = [at for at, (one, other) in enumerate(zip(written, printed, strict=True)) if one != other]
        is_rounded = written.endswith("000") and len(changed) == 1 and not written[changed[0] + 1 :].strip("0")
        return len(changed) == 1 and changed[0] < len(written) - 3 and not is_rounded
    short, long = sorted((written, printed), key=len)
    return len(long) == len(short) + 1 and any(long[:at] + long[at + 1 :] == short for at in range(len(long)))
