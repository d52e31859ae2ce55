"""Making any text fit to store and to send."""


def clip(text: str, max_chars: int) -> str:
    """Keep the start and the end, where errors and totals tend to be."""
    if len(text) <= max_chars:
        return text
    marker = f"\n[... cut: the whole has {len(text):,} characters ...]\n"
    room = max(max_chars - len(marker), 0)
    return text[: room - room // 4] + marker + text[len(text) - room // 4 :]


def valid_text(text: str) -> str:
    """Without the lone surrogates that file names and terminals can bring, which JSON cannot carry."""
    return text if text.isascii() else text.encode(errors="replace").decode()
