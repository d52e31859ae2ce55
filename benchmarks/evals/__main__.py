"""Run the evaluations, going on from where they stopped, and print their tables."""

import argparse
import asyncio
import json
import os
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.evals.bfcl import BFCL, WITHOUT_GRAMMAR
from benchmarks.evals.evaluation import SAMPLE, Evaluation, Results, Row
from benchmarks.evals.gsm_hard import GSM_HARD
from benchmarks.evals.report import table
from benchmarks.evals.rules import SHOP_RULES
from benchmarks.evals.two_actions import TWO_ACTIONS
from sekisho import SekishoError
from sekisho.models import Model, resolve
from sekisho.models.local import Local

EVALUATIONS = {evaluation.name: evaluation for evaluation in (GSM_HARD, *BFCL, SHOP_RULES, TWO_ACTIONS)}
GENERATED = {SHOP_RULES.name, TWO_ACTIONS.name}


@dataclass(frozen=True)
class Column:
    """A column of a table: a model, in one arm of an evaluation."""

    title: str
    model: Model
    arm: str
    results: Results


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.evals", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(EVALUATIONS)} (default: all)")
    parser.add_argument("--model", default="local", help="a model string, as for Agent (default: local)")
    parser.add_argument("--against", metavar="MODEL", help="compare the two models, each with all the runtime's help")
    parser.add_argument("--data", type=Path, default=os.environ.get("SEKISHO_DATA"), help="default: $SEKISHO_DATA")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"), help="where results are kept")
    parser.add_argument("--said", type=argparse.FileType("a"), help="a file to append every reply and tool result to")
    parser.add_argument("--rows", type=int, default=SAMPLE, help="stop after this many rows of each sample")
    parser.add_argument("--dev", action="store_true", help="use the development rows, which are never reported")
    parser.add_argument("--report", action="store_true", help="run nothing; print the tables so far")
    options = parser.parse_args()
    options.names = options.names or list(EVALUATIONS)
    if unknown := set(options.names) - EVALUATIONS.keys():
        parser.error(f"there is no evaluation {unknown.pop()}; choose from {', '.join(EVALUATIONS)}")
    if options.rows < 1:
        parser.error("--rows is 1 or more")
    needs_data = not options.report and set(options.names) - GENERATED
    if needs_data and not (options.data and options.data.is_dir()):
        parser.error("--data or SEKISHO_DATA must name the folder that holds gsm-hard/ and bfcl/")
    return options


def columns(evaluation: Evaluation, options: argparse.Namespace) -> list[Column]:
    def results(name: str) -> Results:
        folder = options.out / ("models" if options.against else "features") / re.sub(r"[^\w.-]", "_", name)
        return Results(folder / f"{evaluation.name}{'.dev' if options.dev else ''}.jsonl")

    def model(name: str, arm: str) -> Model:
        resolved = resolve(name)
        if not isinstance(resolved, Local):  # A hosted model has no grammar to turn off.
            return resolved
        return Local(resolved.name, max_tokens=evaluation.reply_tokens, grammar=arm != WITHOUT_GRAMMAR)

    if options.against:
        arm = evaluation.arms[-1]
        return [Column(name, model(name, arm), arm, results(name)) for name in (options.against, options.model)]
    both = results(options.model)
    return [Column(arm, model(options.model, arm), arm, both) for arm in evaluation.arms]


async def run(plan: Sequence[tuple[Evaluation, list[Column]]], options: argparse.Namespace) -> None:
    """The evaluations take turns, a row each, so that a run that is stopped has a fair sample of them all."""
    samples = [evaluation.sample(options.data, options.dev)[: options.rows] for evaluation, _ in plan]
    for number in range(max(map(len, samples))):
        for (evaluation, compared), rows in zip(plan, samples, strict=True):
            for column in compared:
                if number < len(rows) and not column.results.has(rows[number], column.arm):
                    await try_row(evaluation, rows[number], column, options)


async def try_row(evaluation: Evaluation, row: Row, column: Column, options: argparse.Namespace) -> None:
    start = time.monotonic()
    outcome = await evaluation.trial(column.model, row, column.arm)
    said = outcome.pop("said")
    if options.said:
        print(json.dumps({"id": row["id"], "column": column.title, "said": said}), file=options.said, flush=True)
    column.results.add(row, column.arm, outcome | {"seconds": round(time.monotonic() - start)})
    measure = evaluation.measures[0]
    print(time.strftime("%X"), f"{row['id']}, {column.title}, {measure}: {outcome[measure]}", file=sys.stderr)


def main() -> None:
    options = arguments()
    plan = [(EVALUATIONS[name], columns(EVALUATIONS[name], options)) for name in options.names]
    if not options.report:
        asyncio.run(run(plan, options))
    for evaluation, compared in plan:
        outcomes = [(column.title, column.results.by_arm.get(column.arm, {})) for column in compared]
        print(table(evaluation, outcomes), end="\n\n")


if __name__ == "__main__":
    try:
        main()
    except (SekishoError, FileNotFoundError, KeyboardInterrupt) as error:
        sys.exit(f"{str(error) or 'Stopped.'}\nFinished trials are kept: the same command goes on from them.")
