"""GSM-Hard: word problems with large numbers, worked out in prose or in the sandbox."""

import math
import re
from pathlib import Path

from benchmarks.evals.evaluation import Evaluation, Outcome, Row, account, read_lines, replies
from sekisho import Agent, Budget
from sekisho.models import Model
from sekisho.sandbox import Python

INSTRUCTIONS = {
    "in prose": "Solve the problem step by step, briefly. End with the final number.",
    "with the sandbox": "Solve the problem by running Python code. End with the final number.",
}
STEPS = {"in prose": 1, "with the sandbox": 4}


def rows(data: Path) -> list[Row]:
    lines = read_lines(data / "gsm-hard" / "first-300.jsonl")
    return [{"id": f"gsm-hard_{number}", **line} for number, line in enumerate(lines)]


async def trial(model: Model, row: Row, arm: str) -> Outcome:
    sandboxes = [Python()] if arm == "with the sandbox" else []
    agent = Agent(model, instructions=INSTRUCTIONS[arm], tools=sandboxes, budget=Budget(steps=STEPS[arm]), retries=0)
    try:
        result = await agent.arun(row["input"])
    finally:
        for sandbox in sandboxes:
            sandbox.close()
    return {
        "right": result.status == "done" and is_right(result.output, row),
        "ran code": any(reply.calls for reply in replies(result)),
        "cut off": any(reply.stop == "length" for reply in replies(result)),
        **account(result),
    }


def is_right(answer: str, row: Row) -> bool:
    """Whether the answer's last number is the target. Numbers that only quote the question may follow it."""
    stated, given = _numbers(answer), _numbers(row["input"])
    worked_out = [number for number in stated if number not in given]
    return any(_is_close(number, row["target"]) for number in stated[-1:] + worked_out[-1:])


def _numbers(text: str) -> list[float]:
    written = re.findall(r"(?:(?<![\w)])-)?\$?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?", text)
    return [float(re.sub(r"[$,]", "", number)) for number in written]


def _is_close(value: float, target: float) -> bool:
    """To within 0.001, or the rounding of cents."""
    return math.isclose(value, target, abs_tol=1e-3) or (abs(target) >= 1 and value == round(target, 2))


GSM_HARD = Evaluation(
    "gsm-hard",
    ("in prose", "with the sandbox"),
    ("right", "ran code", "cut off", "prompt tokens", "output tokens"),
    rows,
    trial,
    reply_tokens=384,
)
