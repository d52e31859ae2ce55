"""Run the evaluations, going on from where they stopped, and print their tables."""

import argparse
import asyncio
import json
import os
import re
import signal
import sys
import time
from pathlib import Path

from benchmarks.evals.bfcl import BFCL, WITHOUT_GRAMMAR
from benchmarks.evals.evaluation import SAMPLE, Evaluation, Results, Row
from benchmarks.evals.gsm_hard import GSM_HARD
from benchmarks.evals.report import table
from benchmarks.evals.rules import SHOP_RULES
from sekisho import SekishoError
from sekisho.models import Model, resolve
from sekisho.models.local import Local

EVALUATIONS = {evaluation.name: evaluation for evaluation in (GSM_HARD, *BFCL, SHOP_RULES)}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.evals", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(EVALUATIONS)} (default: all)")
    parser.add_argument("--model", default="local", help="a model string, as for Agent (default: local)")
    parser.add_argument("--data", type=Path, default=os.environ.get("SEKISHO_DATA"), help="default: $SEKISHO_DATA")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"), help="where results are kept")
    parser.add_argument("--said", type=argparse.FileType("a"), help="a file to append every reply and tool result to")
    parser.add_argument("--rows", type=int, default=SAMPLE, help="stop after this many rows of each sample")
    parser.add_argument("--batch", type=int, default=2, help="rows that are tried at once")
    parser.add_argument("--dev", action="store_true", help="use the development rows, which are never reported")
    parser.add_argument("--report", action="store_true", help="run nothing; print the tables so far")
    options = parser.parse_args()
    options.names = options.names or list(EVALUATIONS)
    if unknown := set(options.names) - EVALUATIONS.keys():
        parser.error(f"there is no evaluation {unknown.pop()}; choose from {', '.join(EVALUATIONS)}")
    if options.rows < 1 or options.batch < 1:
        parser.error("--rows and --batch are 1 or more")
    if not options.report and options.names != ["rules"] and not (options.data and options.data.is_dir()):
        parser.error("--data or SEKISHO_DATA must name the folder that holds gsm-hard/ and bfcl/")
    return options


def models(name: str, evaluation: Evaluation) -> dict[str, Model]:
    """The model for each arm. A hosted model has no grammar to turn off."""
    model = resolve(name)
    if not isinstance(model, Local):
        return dict.fromkeys(evaluation.arms, model)
    limit = evaluation.reply_tokens
    return {arm: Local(model.name, max_tokens=limit, grammar=arm != WITHOUT_GRAMMAR) for arm in evaluation.arms}


async def run(evaluation: Evaluation, results: Results, options: argparse.Namespace) -> None:
    rows, model = evaluation.sample(options.data, options.dev)[: options.rows], models(options.model, evaluation)
    waiting, suspensions = iter(rows), 0

    def resumed(*_: object) -> None:
        """Time in suspension counts against the sandbox's timeout, so a trial that spans one is done again."""
        nonlocal suspensions
        suspensions += 1

    signal.signal(signal.SIGCONT, resumed)

    async def one(row: Row, arm: str) -> None:
        outcome, before = None, suspensions
        while outcome is None or before != suspensions:
            before = suspensions
            outcome = await evaluation.trial(model[arm], row, arm)
        said = outcome.pop("said")
        if options.said:
            print(json.dumps({"id": row["id"], "arm": arm, "said": said}), file=options.said, flush=True)
        results.add(row, arm, outcome)
        measure, progress = evaluation.measures[0], f"{len(results.by_arm[arm])}/{len(rows)}"
        print(
            time.strftime("%X"), f"{evaluation.name}, {arm}: {progress}, {measure}: {outcome[measure]}", file=sys.stderr
        )

    async def work() -> None:
        for row in waiting:
            await asyncio.gather(*(one(row, arm) for arm in evaluation.arms if not results.has(row, arm)))

    await asyncio.gather(*(work() for _ in range(options.batch)))


def main() -> None:
    options = arguments()
    folder = options.out / re.sub(r"[^\w.-]", "_", options.model)
    for evaluation in (EVALUATIONS[name] for name in options.names):
        results = Results(folder / f"{evaluation.name}{'.dev' if options.dev else ''}.jsonl")
        if not options.report:
            asyncio.run(run(evaluation, results, options))
        print(table(evaluation, results), end="\n\n", flush=True)


if __name__ == "__main__":
    try:
        main()
    except (SekishoError, FileNotFoundError, KeyboardInterrupt) as error:
        sys.exit(f"{str(error) or 'Stopped.'}\nFinished trials are kept: the same command goes on from them.")
