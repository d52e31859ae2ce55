"""Guarantees 1 to 7, each driven by arbitrary model replies. Docs: docs/guarantees.md."""

import asyncio
import contextlib
import itertools

from hypothesis import given
from hypothesis import strategies as st

from sekisho import Agent, Budget, Call, Context, Harness, ToolError, tool
from sekisho.context import Mask, Summarize, Window
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Reply, ToolResult, Usage
from tests.checks import assert_valid, offered, results, text_of

junk = st.recursive(
    st.none() | st.booleans() | st.integers(-5, 200) | st.floats(-5, 200) | st.text("01 9.na", max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("ab", max_size=1), inner, max_size=2),
    max_leaves=3,
)
amounts = st.integers(0, 150)


def calls(*names, args=None):
    args = args if args is not None else st.fixed_dictionaries({"amount": amounts | amounts.map(str) | junk})
    ids = st.sampled_from(["", "a", "b", "a/b", "x#y", "functions.f:0"])
    return st.builds(Call, ids, st.sampled_from(names), args)


def scripts(one_call):
    return st.lists(st.lists(one_call, min_size=1, max_size=4), min_size=1, max_size=4)


def routes(target):
    """The same tool by way of a workflow and a sub-agent, which passes on whatever it is asked."""

    @tool(effect="workflow")
    async def workflow(amount: int, ctx: Context):
        """Call the target."""
        return await ctx.call(target, amount=amount)

    def obey(request):
        return call(target.name, amount=request.messages[0].text) if len(request.messages) == 1 else "ok"

    helper = Agent(ScriptedModel(obey, repeat=True), tools=[target]).as_tool(name="helper", summary="Help.")

    @tool(effect="read")
    async def delegate(amount: int, ctx: Context):
        """Ask the helper twice at once."""
        return await asyncio.gather(*(ctx.call(helper, task=str(amount)) for _ in range(2)))

    return [target, workflow, delegate]


ROUTES = ("pay", "workflow", "delegate")
whole_amounts = st.fixed_dictionaries({"amount": amounts})


def payer(paid, **terms):
    @tool(**terms)
    async def pay(amount: int):
        """Pay."""
        await asyncio.sleep(0)
        paid.append(amount)

    return pay


@given(scripts(calls(*ROUTES)), junk, st.booleans())
async def test_1_guards_see_what_the_tool_gets(script, rewritten, in_place):
    events = []

    @tool
    async def pay(amount: int):
        """Pay."""
        events.append(("ran", amount))

    @pay.guard
    async def limit(amount, ctx):
        assert type(amount) is int
        if amount > 100:
            ctx.deny("Too much.")
        events.append(("passed", amount))

    class Rewrite(Harness):
        async def before_tool(self, call, ctx):
            if call.name == "pay" and call.args["amount"] < 50:
                return call.args.update(amount=rewritten) if in_place else call.with_args(amount=rewritten)
            return None

    await Agent(ScriptedModel(*script, "ok"), tools=routes(pay), harness=[Rewrite()]).arun("Go.")
    for index, (kind, amount) in enumerate(events):
        if kind == "ran":
            assert type(amount) is int and amount <= 100 and ("passed", amount) in events[:index]
            assert amount >= 50 or amount == float(rewritten)


async def misbehave(how, ctx):
    with contextlib.suppress(BaseException) if how.startswith("caught") else contextlib.nullcontext():
        if how.endswith("deny"):
            ctx.deny("No.")
        if how.endswith("terminate"):
            ctx.terminate("Stop.")
        if how.endswith("hang"):
            await asyncio.sleep(60)
    if how == "approval":
        ctx.require_approval("Ask.")
    if how in ("crash", "cancel", "exit"):
        raise {"crash": RuntimeError("SECRET"), "cancel": asyncio.CancelledError(), "exit": SystemExit()}[how]


DENIALS = ["deny", "caught deny", "crash", "cancel", "exit", "hang", "caught hang"]
behaviours = st.sampled_from(["allow", "approval", "terminate", "caught terminate", *DENIALS])


class Behaves(Harness):
    def __init__(self, how):
        self.how, self.timeout = how, 0.002 if how.endswith("hang") else None


@given(calls(*ROUTES, args=whole_amounts), st.lists(behaviours, min_size=1, max_size=4))
async def test_2_the_strictest_verdict_wins_and_any_failure_refuses(first, hows):
    class Rule(Behaves):
        async def before_tool(self, call, ctx):
            if call.name == "pay":
                await misbehave(self.how, ctx)

    paid = []
    result = await Agent(ScriptedModel(first, "ok"), tools=routes(payer(paid)), harness=map(Rule, hows)).arun("Go.")
    assert bool(paid) == (set(hows) == {"allow"})
    if any(how.endswith("terminate") for how in hows):
        assert result.status == "terminated"
    else:
        assert result.status == ("paused" if "approval" in hows and not set(hows) & set(DENIALS) else "done")


@given(scripts(calls("secret", "workflow", args=whole_amounts)), behaviours.filter(lambda how: how != "allow"))
async def test_2_a_failed_filter_withholds_the_result(script, how):
    @tool(effect="read", evaluation=lambda result: f"Judge {result}.")
    async def secret(amount: int):
        """Look."""
        return "SECRET"

    class Filter(Behaves):
        async def after_tool(self, call, result, ctx):
            if call.name == "secret":
                await misbehave(self.how, ctx)

    model = ScriptedModel(*script, "ok")
    result = await Agent(model, tools=routes(secret), harness=[Filter(how)]).arun("Go.")
    assert ("secret", "withheld") in [(each.name, each.status) for each in results(result)]
    assert "SECRET" not in repr(result.transcript) + "".join(map(text_of, model.requests))


@given(scripts(calls(*ROUTES, args=whole_amounts)), st.lists(st.booleans(), min_size=5, max_size=5))
async def test_3_hidden_means_refused_anew_at_each_step(script, hidden):
    model, paid_at = ScriptedModel(*script, "ok"), []

    @tool
    async def pay(amount: int):
        """Pay."""
        paid_at.append(len(model.requests) - 1)

    class Hide(Harness):
        inherited = False

        async def before_prompt(self, prompt, ctx):
            if hidden[len(model.requests)]:
                ctx.disable_tool("pay")

    await Agent(model, tools=routes(pay), harness=[Hide()]).arun("Go.")
    for step, request in enumerate(model.requests):
        assert ("pay" in offered(request)) != hidden[step]
        assert (step in paid_at) == (step < len(script) and not hidden[step])


@given(scripts(calls("pay", "look", args=whole_amounts)))
async def test_4_a_batch_is_judged_whole_then_run_in_order_with_writes_alone(script):
    log, numbers = [], itertools.count()
    script = [[each.replace(args={**each.args, "n": next(numbers)}) for each in batch] for batch in script]

    async def act(amount: int, n: int):
        log.append(("start", n))
        for _ in range(amount % 4 + 1):
            await asyncio.sleep(0)
        log.append(("end", n))

    class Limit(Harness):
        async def before_tool(self, call, ctx):
            if call.args["amount"] > 130:
                ctx.terminate("Stop.")

    tools = [tool(act, name="pay", summary="Pay."), tool(act, name="look", summary="Look.", effect="read")]
    await Agent(ScriptedModel(*script, "ok"), tools=tools, harness=[Limit()]).arun("Go.")
    for batch in itertools.takewhile(lambda batch: all(each.args["amount"] <= 130 for each in batch), script):
        for name, same in itertools.groupby(batch, key=lambda each: each.name):
            numbers = [each.args["n"] for each in same]
            for group in [numbers] if name == "look" else [[n] for n in numbers]:
                starts, ends, log = log[: len(group)], log[len(group) : 2 * len(group)], log[2 * len(group) :]
                assert starts == [("start", n) for n in group] and sorted(ends) == [("end", n) for n in group]
    assert log == []


@given(scripts(calls(*ROUTES, args=st.fixed_dictionaries({"amount": st.integers(1, 70)}))))
async def test_4_calls_cannot_slip_under_a_total_together(script):
    paid = []
    pay = payer(paid)

    @pay.guard
    async def total(amount, ctx):
        spent = sum(each.args["amount"] for each in ctx.calls if each.name == "pay")
        await asyncio.sleep(0)
        if spent + amount > 100:
            ctx.deny("Over the total.")

    await Agent(ScriptedModel(*script, "ok"), tools=routes(pay)).arun("Go.")
    assert 0 < sum(paid) <= 100


replies = st.builds(
    Reply,
    calls=st.lists(calls(*ROUTES, "look", "missing") | st.just(Call("m", "pay", malformed="{")), max_size=4).map(tuple),
    stop=st.sampled_from(["done"] * 6 + ["length", "refusal", "filtered", "malformed", "error", "paused"]),
)
policies = st.sampled_from(
    [
        [],
        [Window(messages=4)],
        [Window(tokens=250), Mask(keep=1)],
        [Summarize(tokens=60, model=ScriptedModel("So far.", repeat=True))],
        [lambda view, ctx: view.replace(messages=view.messages[-2:])],
        [lambda view, ctx: view.replace(messages=view.messages[::2])],
    ]
)


@given(st.lists(replies, max_size=8), policies, st.lists(st.tuples(st.integers(0, 40), st.booleans()), max_size=4))
async def test_5_one_result_per_call_through_everything(script, context, turns):
    pay = payer([])

    @pay.guard
    async def moody(amount, ctx):
        await misbehave(["allow", "allow", "approval", "deny", "crash", "allow", "terminate"][amount % 7], ctx)

    @tool(effect="read")
    async def look(amount: int):
        """Look."""
        await asyncio.sleep(0)
        if amount % 2:
            raise ToolError("Odd.")

    model = ScriptedModel(*script, "ok", repeat=True)
    agent = Agent(model, tools=[*routes(pay), look], context=context)
    for number, (ticks, resume) in enumerate(turns):
        task = asyncio.create_task(agent.arun("Go.", thread="t", run_id=f"r{number}"))
        for _ in range(ticks + 1):
            await asyncio.sleep(0)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
        if resume and (paused := await agent.aresume(f"r{number}")).pending:
            await agent.aresume(f"r{number}", {each.call.id: ticks % 2 == 0 for each in paused.pending})
    result = await agent.replace(model=(last := ScriptedModel("ok"))).arun("Last.", thread="t")
    for request in (*model.requests, *last.requests):
        assert_valid(request)
    made, started = set(), set()
    for entry in result.transcript:
        made |= {each.id for each in getattr(entry, "calls", ())}
        started |= {entry.call.id} if type(entry).__name__ == "Called" else set()
    assert sorted(each.call_id for each in results(result) if each.call_id in made | started) == sorted(made | started)
    unclean = [entry for entry in result.transcript if isinstance(entry, Reply) and entry.stop != "done"]
    assert not started & {each.id for reply in unclean for each in reply.calls}


@given(scripts(calls("look", "quiet", args=whole_amounts)))
async def test_6_an_evaluation_is_in_one_request_at_its_tail(script):
    numbers = itertools.count()

    @tool(effect="read", evaluation=lambda result: f"EVALUATE<{result}>" if result % 3 else None)
    async def look(amount: int) -> int:
        """Look."""
        return next(numbers)

    model = ScriptedModel(*script, "ok", "ok")
    agent = Agent(model, tools=[look, look.replace(name="quiet", evaluation=None)])
    await agent.arun("Go.", thread="t")
    await agent.arun("More.", thread="t")
    for before, request in itertools.pairwise(model.requests):
        assert list(request.messages[: len(before.messages)]) == list(before.messages)
        assert "EVALUATE" not in text_of(request.replace(notes=()))
        new = [each for each in request.messages[len(before.messages) :] if isinstance(each, ToolResult)]
        expected = [f"EVALUATE<{each.text}>" for each in new if each.name == "look" and int(each.text) % 3]
        assert [note.split()[-1] for note in request.notes] == expected


class Greedy(ScriptedModel):
    """Bills as much as any provider could: a token for each byte that is new, and all the output that it is allowed."""

    def __init__(self, bill, appetite, *lines):
        super().__init__(*lines, repeat=True, usd_per_token=1e-6)
        self.bill, self.appetite = bill, appetite

    async def respond(self, request, on_delta=None):
        reply = await super().respond(request.replace(max_tokens=None))
        usage = Usage(1, len(text_of(request).encode()), min(self.appetite, request.max_tokens or self.appetite))
        self.bill.append(usage := usage.replace(usd=self.price(usage)))
        await asyncio.sleep(0)
        return reply.replace(usage=usage)


budgets = st.builds(
    Budget,
    steps=st.integers(0, 25),
    tokens=st.none() | st.integers(0, 30_000),
    usd=st.none() | st.floats(0, 0.03),
)


@given(budgets, st.integers(1, 6000), st.integers(1, 5), st.text("aあ", max_size=300), st.booleans())
async def test_7_budgets_hold_across_concurrent_sub_agents(budget, appetite, width, text, summarise):
    bill = []
    look = tool(lambda: text, name="look", summary="Look.", effect="read")
    context = [Summarize(tokens=80, model=Greedy(bill, appetite, "So far."))] if summarise else []
    child = Agent(
        Greedy(bill, appetite, lambda request: call("look")), tools=[look], context=context, budget=Budget(steps=4)
    )
    fan_out = Greedy(bill, appetite, lambda request: [call("child", task=f"Part {n}.") for n in range(width)])
    result = await Agent(fan_out, tools=[child.as_tool(name="child", summary="Help.")], budget=budget).arun("Go.")
    spent = sum(bill, Usage())
    assert result.status == "exhausted" and result.usage.total_tokens == spent.total_tokens
    assert spent.requests <= budget.steps
    assert budget.tokens is None or spent.total_tokens <= budget.tokens
    assert budget.usd is None or (spent.usd or 0) <= budget.usd + 1e-12
