"""A run as one self-contained web page.

The page is complete without its script, which adds the filter and the chart's read-out, and keeps the reader's place.
Its content policy lets it load nothing and run nothing else, as a second wall behind the escaping in `markup`.
"""

import base64
import hashlib
from collections.abc import Iterable
from importlib.resources import files

from sekisho.cli.page import chart, overview, timeline
from sekisho.cli.page.markup import Html, gist, h
from sekisho.cli.page.outline import Outline
from sekisho.transcript import Entry

__all__ = ["render"]


def render(transcript: Iterable[Entry]) -> str:
    """The page for the last run in a thread's transcript."""
    run = Outline(list(transcript))
    style, script = (files(__name__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; base-uri 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    )
    head = h(
        "head",
        h("meta", charset="utf-8"),
        h("meta", http_equiv="Content-Security-Policy", content=policy),
        h("meta", name="viewport", content="width=device-width, initial-scale=1"),
        h("title", f"{gist(run.prompt, 60)} · Sekisho"),
        h("style", Html(style)),
    )
    skip = h("a.skip", "Skip to the agents and verdicts", href="#sidebar")
    columns = h("div.columns", h("main", chart.section(run), timeline.section(run)), overview.sidebar(run))
    body = h("body", skip, overview.header(run), columns, h("script", Html(script)))
    return f"<!doctype html>\n{h('html', head, body, lang='en')}\n"
