"""Guarantee 7: the most that a model call can cost is set aside before it is made."""

import asyncio
import bisect
import math
from collections.abc import Callable, Iterable

from sekisho.errors import DefinitionError
from sekisho.harness.budget import Budget
from sekisho.models.base import Model
from sekisho.transcript import Usage

MIN_OUTPUT_TOKENS = 16  # The least that every provider accepts.


class OverBudget(Exception):
    def __init__(self, account: "Account", limit: str) -> None:
        amount = getattr(account.budget, limit)
        named = f"${amount:g}" if limit == "usd" else f"{amount:,} {limit}"
        super().__init__(f"The budget of {named} does not cover another step.")
        self.account = account


class Account:
    """A budget and what has been drawn on it. Whatever is drawn is drawn on the accounts above too."""

    def __init__(self, budget: Budget, above: "Account | None", spent: Usage, seconds_used: float = 0.0) -> None:
        self.budget, self.spent = budget, spent
        self.chain: tuple[Account, ...] = (self, *(above.chain if above else ()))
        seconds_left = math.inf if budget.seconds is None else budget.seconds - seconds_used
        self.deadline = asyncio.get_running_loop().time() + seconds_left
        self.counts_usd = any(account.budget.usd is not None for account in self.chain)
        self.counts_tokens = self.counts_usd or any(account.budget.tokens is not None for account in self.chain)
        self._reserved: list[Usage] = []
        self._waiting: list[asyncio.Event] = above._waiting if above else []

    def check_prices(self, models: Iterable[Model]) -> None:
        for model in models if self.counts_usd else ():
            if model.price(Usage(1, 1, 1)) is None:
                raise DefinitionError(
                    f"The price of {model.name} is unknown, so a budget in dollars cannot be kept. "
                    "Give the model its prices=, or budget in tokens."
                )

    async def reserve(self, model: Model, input_bound: Callable[[], int], most: int | None = None) -> Usage:
        """Set aside one call's worst case. Its `output_tokens` is the clamp, where tokens or dollars are counted."""
        self.check_prices([model])
        input_tokens = input_bound() if self.counts_tokens else 0
        while True:
            grant = self._largest_grant(model, input_tokens, most)
            if not any(account._passed(sum(account._reserved, grant)) for account in self.chain if account._reserved):
                for account in self.chain:
                    account._reserved.append(grant)
                return grant
            # Calls under way mostly cost less than they reserved, so wait for them instead of giving up.
            self._waiting.append(settled := asyncio.Event())
            await settled.wait()

    def settle(self, reserved: Usage, spent: Usage) -> None:
        for account in self.chain:
            account._reserved.remove(reserved)
            account.spent += spent
        while self._waiting:
            self._waiting.pop(0).set()

    def affordable_output(self, model: Model, input_tokens: int, most: int) -> int:
        """How many of `most` output tokens a call could have now."""
        try:
            clamp = self._largest_grant(model, input_tokens, most).output_tokens
        except OverBudget:
            return 0
        return clamp if self.counts_tokens else most

    def _largest_grant(self, model: Model, input_tokens: int, most: int | None) -> Usage:
        def worst(output_tokens: int) -> Usage:
            usage = Usage(1, input_tokens, output_tokens)
            if not self.counts_usd:
                return usage
            prices = (model.price(usage), model.price(usage.replace(cache_write_tokens=input_tokens)))
            return usage.replace(usd=max(price or 0.0 for price in prices))

        def refusal(grant: Usage) -> OverBudget | None:
            return next((OverBudget(each, limit) for each in self.chain if (limit := each._passed(grant))), None)

        most = (most or model.max_output_tokens) if self.counts_tokens else 0
        if not refusal(grant := worst(most)):
            return grant
        outputs = range(min(MIN_OUTPUT_TOKENS, most), most + 1)
        if error := refusal(worst(outputs[0])):
            raise error
        return worst(outputs[bisect.bisect(outputs, False, key=lambda output: bool(refusal(worst(output)))) - 1])

    def _passed(self, more: Usage) -> str | None:
        """The limit that spending this much more would pass."""
        budget, spent = self.budget, self.spent
        if budget.steps is not None and spent.requests + more.requests > budget.steps:
            return "steps"
        if budget.tokens is not None and spent.total_tokens + more.total_tokens > budget.tokens:
            return "tokens"
        if budget.usd is not None and (spent.usd or 0.0) + (more.usd or 0.0) > budget.usd:
            return "usd"
        return None


def charge(reserved: Usage | None, reported: Usage) -> Usage:
    """What a reply costs a budget: what it reports or, where it reports nothing, all that was set aside."""
    if reserved is None:
        return reported
    if not reported.total_tokens:
        return reserved
    return reported if reported.usd is not None else reported.replace(usd=reserved.usd)
