"""Turn a CSV file or an Excel workbook into an answer and a chart.

    python examples/analyst.py sales.csv "Which region sold the most?" --chart regions.png

It needs the `data` extra. The model is the one that SEKISHO_MODEL names, or else the embedded one.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from sekisho import Agent, Budget, Context, File, Harness, SekishoError
from sekisho.models import Model
from sekisho.sandbox import Python
from sekisho.transcript import Entry, ToolResult

# Prints the file's first rows for the prompt. The file may come from anywhere, so even this runs in the sandbox.
FIRST_LOOK = """
if name.lower().endswith((".xlsx", ".xlsm")):
    import pandas as pd
    for sheet, rows in pd.read_excel(name, sheet_name=None, header=None, nrows=5).items():
        print(f"Sheet {sheet!r}:", rows.to_csv(index=False, header=False), sep="\\n", end="")
else:
    with open(name, encoding="utf-8-sig", errors="backslashreplace") as text:
        print(*text.read(2000).splitlines()[:5], sep="\\n")
"""


def charts(transcript: Sequence[Entry]) -> list[File]:
    """The sandbox returns each figure that a program shows, saves or leaves open."""
    results = (entry for entry in transcript if isinstance(entry, ToolResult) and entry.status == "ok")
    return [file for result in results for file in result.files if file.media_type == "image/png"]


class NeedsChart(Harness):
    """Accepts an answer only if the sandbox really returned a chart, whatever the model claims."""

    def before_finish(self, output: str, ctx: Context) -> None:
        if not charts(ctx.transcript):
            ctx.deny("There is no chart yet. Run code that draws one with matplotlib, then answer the question.")


def analyse(table: File, question: str, model: str | Model) -> tuple[str, File]:
    sandbox = Python(files=[table], timeout=60)
    look = sandbox.execute(FIRST_LOOK, {"name": table.name})
    if look.error:
        raise SekishoError(f"Cannot read {table.name}. {look.error.splitlines()[-1]}")
    agent = Agent(
        model,
        instructions="You are a data analyst. Compute with pandas, and answer briefly from what your code printed.",
        tools=[sandbox],
        harness=[NeedsChart()],
        budget=Budget(steps=10),
    )
    task = f"{question} Print the figures, and draw a chart of them with matplotlib."
    result = agent.run(f"The file {table.name!r} is in the current folder. It begins:\n{look.stdout}\n{task}")
    return result.output, charts(result.transcript)[-1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Ask a question about a table.")
    parser.add_argument("table", help="a CSV file or an Excel workbook")
    parser.add_argument("question")
    parser.add_argument("--chart", type=Path, default="chart.png", help="where to save it (default: %(default)s)")
    options = parser.parse_args()
    try:
        answer, chart = analyse(File.read(options.table), options.question, os.environ.get("SEKISHO_MODEL") or "local")
        print(answer)
        options.chart.write_bytes(chart.data)
    except (SekishoError, OSError) as error:
        sys.exit(str(error))
    print(f"Saved {options.chart}", file=sys.stderr)
