"""Japanese, Chinese and Korean in charts. matplotlib's own fonts have none, and it does not look for one that does."""

import contextlib
import functools
import logging
import os
import re
import sys
import warnings
from types import ModuleType
from typing import Any

from matplotlib import font_manager

CJK = re.compile("[\u1100-\u11ff\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff]")
FOLDERS = ["/usr/share/fonts", "/usr/local/share/fonts", os.path.join(sys.prefix, "fonts")]
# A font is tried sooner for each of these that its name matches, the first counting most.
PREFERRED = [r"cjk|han|ipa|wqy|nanum|takao|fallback", r"sans|goth|hei", r"regular"]
NO_FONT = "No font here can draw {!r}, so the chart shows boxes. The user can install one, such as fonts-noto-cjk.\n"

_fallbacks: list[str] = []
_seen: set[str] = set()


def adapt(text: ModuleType) -> None:
    """Whatever font a program names, those that its labels need are put behind it."""
    set_text, find_fonts = text.Text.set_text, vars(font_manager.FontManager)["_find_fonts_by_props"]

    @functools.wraps(set_text)
    def set_text_and_look(label: Any, s: object) -> None:
        set_text(label, s)
        for character in CJK.findall(label.get_text()):
            if character not in _seen:
                _seen.add(character)
                _provide_for(character)

    text.Text.set_text = set_text_and_look
    manager: Any = font_manager.FontManager
    manager._find_fonts_by_props = lambda *args, **options: [*find_fonts(*args, **options), *_fallbacks]
    # A program often names a font of another system, and would hear of that once for every label.
    logging.getLogger(font_manager.__name__).addFilter(lambda record: _first_time(record.getMessage()))


def _first_time(key: str) -> bool:
    is_new = key not in _seen
    _seen.add(key)
    return is_new


def _provide_for(character: str) -> None:
    if any(_has(path, character) for path in _fallbacks):
        return
    if NO_FONT not in _seen and (found := next((path for path in _installed() if _has(path, character)), None)):
        _fallbacks.append(found)
    elif _first_time(NO_FONT):
        sys.stderr.write(NO_FONT.format(character))
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from")


@functools.cache
def _installed() -> list[str]:
    """From the folders, since matplotlib's cached list does not learn of a font that was installed later."""
    paths = sorted(font_manager.findSystemFonts(FOLDERS))
    return sorted(paths, key=lambda path: [not re.search(each, os.path.basename(path), re.I) for each in PREFERRED])


def _has(path: str, character: str) -> bool:
    with contextlib.suppress(OSError, RuntimeError):  # unreadable, or a format that FreeType cannot scale
        return bool(font_manager.get_font(path).get_char_index(ord(character)))
    return False
