"""Make run.png: a scripted model, with the real sandbox, gate and page. It needs the test extra and Chromium.

python docs/images/make_run.py
"""

import io
import shutil
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from sekisho import Agent, Context, tool
from sekisho.cli.page import render
from sekisho.sandbox import Python
from sekisho.testing import ScriptedModel, call

CODE = """\
import pandas as pd
spend = pd.DataFrame(travel_spend()).set_index("month")
spend.plot.bar(figsize=(6.4, 1.3), rot=0, legend=False, xlabel="", ylabel="yen")
print("Monthly average:", round(spend.yen.mean()))"""


@tool(effect="read")
def travel_spend() -> list[dict[str, str | int]]:
    """Travel spend by month, in yen."""
    spend = {"Jan": 31_000, "Feb": 28_000, "Mar": 46_000, "Apr": 39_000, "May": 44_000, "Jun": 52_000}
    return [{"month": month, "yen": yen} for month, yen in spend.items()]


@tool(effect="read", evaluation="No hits is a failure: search again with broader words.")
def search_rules(query: str) -> list[str]:
    """Search the company's rules."""
    return ["Rule 12: a quarter's travel budget may be up to three times the monthly average of the last half year."]


@tool(usage="Only once the amount has been checked against the rules.")
def approve_budget(amount: int) -> str:
    """Approve a budget, in yen."""
    return f"Approved ¥{amount:,}."


@approve_budget.guard
def within_limit(amount: int, ctx: Context) -> None:
    if amount > 100_000:
        ctx.deny("Amounts over ¥100,000 need a director.")


def run():
    price = 4e-6
    reader = ScriptedModel(
        call("search_rules", query="travel budget"), "Up to three times the monthly average.", usd_per_token=price
    )
    policy = Agent(reader, instructions="You answer from the company's rules.", tools=[search_rules])
    model = ScriptedModel(
        call("python", code=CODE),
        call("policy", task="How large may a quarter's travel budget be?"),
        call("approve_budget", amount=120_000),
        "The rules allow ¥120,000, but that is over my limit. Nothing was approved: please ask a director.",
        usd_per_token=price,
    )
    tools = [Python(tools=[travel_spend]), policy.as_tool(name="policy", summary="Ask about rules."), approve_budget]
    agent = Agent(model, name="finance", instructions="You help the finance team. Compute, never guess.", tools=tools)
    return agent.run("Work out the Q3 travel budget from this year's spend, and approve it.")


if __name__ == "__main__":
    page = render(run().transcript)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 1240, "height": 900}, device_scale_factor=1.5)
        tab.set_content(page)
        shot = Image.open(io.BytesIO(tab.screenshot(full_page=True)))
    shot.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(
        Path(__file__).with_name("run.png"), optimize=True
    )
