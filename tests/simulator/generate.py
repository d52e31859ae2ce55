"""From a seed to a scenario.

Each seed switches on its own subset of `FEATURES`. With everything on at once, a run would be refused or ended before
it got anywhere; with a few features, each is met often and deep in a run.
"""

import itertools
import random
from dataclasses import replace

from tests.simulator.arguments import FIRST, SECOND
from tests.simulator.reactions import REACTIONS
from tests.simulator.scenario import MISSING_TOOL, Fault, Rule, Scenario, Step, ToolPlan, Turn, only_reads, steps_in
from tests.simulator.tools import FATES

# How likely a seed is to have each.
FEATURES = {
    "parallel": 0.4,
    "workflow": 0.5,
    "program": 0.3,
    "agent": 0.5,
    "quarantine": 0.25,
    "labels": 0.4,
    "state": 0.4,
    "terms": 0.2,
    "final": 0.1,
    "failures": 0.6,
    "doubts": 0.5,
    "retries": 0.4,
    "forms": 0.25,
    "prices": 0.05,
    "deadlines": 0.08,
    "steps": 0.15,
    "tokens": 0.15,
    "ask": 0.6,
    "deny": 0.4,
    "break": 0.2,
    "rewrite": 0.3,
    "total": 0.35,
    "disable": 0.35,
    "terminate": 0.08,
    "input": 0.2,
    "leave open": 0.3,
    "expiry": 0.3,
    "handoffs": 0.3,
    "background": 0.25,
}

BEFORE = ("guard", "before_tool")
AFTER = ("after_tool", "after_error", "before_state_update")
EACH_STEP = ("before_prompt", "policy")

# For each feature that is a kind of rule: its actions, and where they can stand.
RULES = {
    "ask": (("ask", "ask", "quote"), (*BEFORE, "guard", "body")),
    "leave open": (("ask", "ask", "ask", "quote"), (*BEFORE, *BEFORE, "body")),
    "input": (("input",), ("body",)),
    "deny": (("deny", "deny and catch"), (*BEFORE, *BEFORE, "body", *AFTER)),
    "break": (("raise", "hang"), (*BEFORE, *AFTER)),
    "rewrite": (("cap", "cap in place"), ("before_tool",)),
    "total": (("total",), BEFORE),
    "disable": (("disable",), (*BEFORE, "body", *AFTER, *EACH_STEP, *EACH_STEP)),
    "terminate": (("terminate",), (*BEFORE, "body", "after_tool")),
}


def generate(seed):
    return with_origins(Generator(seed).scenario())


def with_origins(scenario):
    """Add sealed values and keys. They have odds of their own, which leave the rest of a seed's scenario as it is."""
    dice = random.Random(f"origins {scenario.seed}")
    seals = any(plan.untrusted or plan.private for plan in scenario.tools) and dice.random() < 0.5
    passes, keys = ["", "note", "to"] if seals else [""], ["", "given", "invented"] if dice.random() < 0.15 else [""]

    def marked(plan):
        return replace(plan, trusts=plan.is_leaf and dice.random() < 0.6, seals=dice.random() < 0.5) if seals else plan

    def varied(script):
        return tuple(tuple(map(varied_step, batch)) for batch in script)

    def varied_step(step):
        return replace(step, passes=dice.choice(passes), key=dice.choice(keys), script=varied(step.script))

    turns = tuple(replace(turn, script=varied(turn.script)) for turn in scenario.turns)
    return replace(scenario, seals=seals, tools=tuple(map(marked, scenario.tools)), turns=turns)


class Generator:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.features = {name for name, chance in FEATURES.items() if self.chance(chance)}
        self.plans = {}

    def chance(self, chance, feature=None):
        return (feature is None or feature in self.features) and self.random.random() < chance

    def maybe(self, chance, feature, choices, otherwise=None):
        return self.random.choice(choices) if self.chance(chance, feature) else otherwise

    def scenario(self):
        self.add_tools()
        turns = tuple(self.turn(f"t{number}") for number in range(1, self.random.randint(1, 3) + 1))
        moments = 4 * sum(1 for turn in turns for _ in steps_in(turn.script))
        has_final = any(plan.final for plan in self.plans.values())
        return Scenario(
            self.seed,
            tools=tuple(self.plans.values()),
            rules=self.rules(),
            turns=turns,
            flow=self.maybe(0.9, "labels", ["approval", "deny"]),
            shows_state=self.chance(0.6, "state"),
            output=self.maybe(0.4, None, ["receipt"] if has_final else ["receipt", "receipts"], "text"),
            max_steps=self.maybe(1, "steps", range(2, 15)),
            max_tokens=self.maybe(1, "tokens", range(6_000, 30_000, 500)),
            max_seconds=self.maybe(0.4, "deadlines", [0.7, 1.5, 3.0]),
            fallback=self.chance(0.3) or self.chance(0.7, "tokens"),
            first_model_steps=self.maybe(0.6, "tokens", range(1, 6)),
            verifier=not has_final and self.chance(0.15),
            padding=self.maybe(0.7, "tokens", [3_000, 6_000, 12_000], 0),
            model_quirk=self.maybe(0.01, None, ["float usage", "lone surrogate"]),
            save_seconds=self.maybe(0.4, None, [0.003, 0.07], 0.0),
            first_tool=self.chance(0.1),
            history=self.chance(0.2),
            faults=tuple(self.fault(moments) for _ in range(self.random.choice([0, 1, 1, 2, 3, 5]))),
            reactions=tuple(self.random.choices(list(REACTIONS), k=self.random.choice([0, 1, 1, 2, 3]))),
            restarts=self.chance(0.6),
            approver=self.chance(0.2),
            answers_wait=self.maybe(0.6, "leave open", ["turn", "end"], ""),
            rejoins_every=self.maybe(1, "background", [5, 13, 40], 0),
        )

    def add_tools(self):
        """A tool can use only those made before it, so nothing recurses."""
        for kind, most in (("read", 2), ("write", 3)):
            for number in range(1, self.random.randint(1, most) + 1):
                self.plans[f"{kind}{number}"] = self.leaf(f"{kind}{number}", kind)
        if "quarantine" in self.features:
            self.plans["quarantine1"] = ToolPlan("quarantine1", "quarantine", ("read1",))
        kinds = [kind for kind in ("workflow", "program", "agent") if kind in self.features]
        for number in range(1, self.random.randint(1, 3) + 1) if kinds else ():
            kind = self.random.choice(kinds)
            self.plans[f"{kind}{number}"] = self.composite(f"{kind}{number}", kind)
        if "final" in self.features:
            self.plans["final1"] = ToolPlan("final1", "write", final=True)
        required = {name for plan in self.plans.values() for name in plan.requires}
        for name in (name for name in self.plans if name not in required):
            self.plans[name] = replace(self.plans[name], only_for=self.one_agent())

    def one_agent(self):
        return self.maybe(0.3, "handoffs", [FIRST, SECOND], "")

    def leaf(self, name, kind):
        return ToolPlan(
            name,
            kind,
            idempotent=kind == "write" and self.chance(0.2),
            recovers=kind == "write" and self.chance(0.2),
            untrusted=self.chance(0.6 if kind == "read" else 0.1, "labels"),
            private=self.chance(0.2, "labels"),
            sends=self.chance(0.25, "labels"),
            evaluated=self.chance(0.2),
            max_calls=self.maybe(0.4, "terms", [1, 2, 4]),
            requires=self.maybe(0.3, "terms", [(each,) for each in self.plans] or [()], ()),
            empties_arguments=self.chance(0.2),
            writes_state=self.chance(0.5, "state"),
            reads_state=self.chance(0.2, "state"),
        )

    def composite(self, name, kind):
        return ToolPlan(
            name,
            kind,
            uses=tuple(self.random.sample(list(self.plans), self.random.randint(1, min(4, len(self.plans))))),
            timeout=self.maybe(0.6, "deadlines", [0.9, 1.7]),
            private_state=kind == "agent" and self.chance(0.3, "state"),
            max_steps=self.maybe(0.2, None, [1, 2]) if kind == "agent" else None,
        )

    def rules(self):
        kinds = [kind for kind in RULES if kind in self.features for _ in range(self.random.randint(1, 3))]
        self.random.shuffle(kinds)
        return tuple(self.rule(f"rule{number}", kind) for number, kind in enumerate(kinds, 1))

    def rule(self, name, kind):
        action, place = map(self.random.choice, RULES[kind])
        tool = self.random.choice(self.subjects(kind, place))
        owners = [each for each in self.named("agent") if tool in self.plans[each].uses]
        can_be_owned = owners and place in ("before_tool", *AFTER) and kind != "total"
        asks = kind in ("ask", "leave open", "input")
        owner = self.maybe(0.4, None, owners, "") if can_be_owned else ""
        return Rule(
            name,
            place,
            action,
            tool,
            over=self.random.choice([100, 150, 300] if kind == "total" else [0, 30, 60, 90]),
            target=self.random.choice([each for each in self.plans if each != tool]) if kind == "disable" else "",
            role=self.maybe(0.5, None, ["customer", "manager"], "") if asks else "",
            leaves_open=kind == "leave open",
            expires=asks and self.chance(0.6, "expiry"),
            owner=owner,
            only_for=self.one_agent() if place == "before_tool" and kind != "total" and not owner else "",
        )

    def subjects(self, kind, place):
        """The tools that such a rule can be about. For a rule of each step it is a sub-agent, or "" for the top one."""
        if place in EACH_STEP:
            return ["", "", *self.named("agent")]
        if kind == "total":
            return self.named("write")
        if kind == "input":
            return self.named("workflow", "program") or self.named("read", "write")
        if place in AFTER or kind == "rewrite":
            return self.named("read", "write")
        return self.named("read", "write", "workflow", "program", *(() if place == "body" else ("agent",)))

    def named(self, *kinds):
        return [name for name, plan in self.plans.items() if plan.kind in kinds]

    def turn(self, ref):
        script = self.script(ref, list(self.plans), self.random.randint(2, 7), by_model=True)
        hands_over = tuple(number for number in range(len(script)) if self.chance(0.3, "handoffs"))
        return Turn(ref, script, follows_up=self.chance(0.6), hands_over=hands_over)

    def script(self, ref, names, length, by_model):
        refs = (f"{ref}.{number}" for number in itertools.count(1))
        batches = [self.batch(names, by_model) for _ in range(length)]
        return tuple(tuple(self.step(next(refs), name, names, by_model) for name in batch) for batch in batches)

    def batch(self, names, by_model):
        chosen = self.random.choices(names, k=self.random.choice([1, 1, 2, 3, 4]))
        if by_model and self.chance(0.1, "disable"):
            chosen.append(MISSING_TOOL)
        if "parallel" in self.features:
            return chosen
        reads = [name for name in chosen if only_reads(name, self.plans)]
        return [name for name in chosen if name not in reads] + reads[:1] if by_model else chosen[:1]

    def step(self, ref, name, beside, by_model):
        plan = self.plans.get(name) or ToolPlan(name, "read")
        if not plan.is_leaf and plan.kind != "quarantine":
            script = self.script(ref, plan.uses, self.random.randint(1, 3), by_model=plan.kind == "agent")
            fate = "ok" if plan.kind == "agent" else self.maybe(0.2, "failures", ["error"], "ok")
            answer = self.maybe(0.1, None, ["reject"], "approve")
            return Step(ref, name, self.amounts(), fate, answer=answer, optional=self.chance(0.5), script=script)
        writes = [each for each in beside if self.plans[each].kind == "write"]
        is_undone = not by_model and plan.kind == "write" and self.chance(0.4)
        forms = self.maybe(0.2, "forms", ["as text", "as text", "invalid", "cut off"], "plain")
        return Step(
            ref,
            name,
            self.amounts(),
            fate=self.fate(),
            form=self.maybe(0.5, "prices", ["with price"], forms) if by_model else "plain",
            seconds=self.random.choice([0.0, 0.0, 0.1, 0.22, 0.46]),
            answer=self.maybe(0.3, None, ["reject", "edit"], "approve"),
            retries=self.maybe(0.4, "retries", [1, 1, 2, 5], 0) if by_model else 0,
            optional=not by_model and self.chance(0.6),
            undo=Step(f"{ref}u", self.random.choice(writes), fate=self.fate()) if is_undone else None,
        )

    def amounts(self):
        return tuple(self.random.choices(range(10, 70, 10), k=self.random.randint(1, 2)))

    def fate(self):
        in_doubt = self.chance(0.15, "doubts")
        if in_doubt or self.chance(0.2, "failures"):
            return self.random.choice([name for name, fate in FATES.items() if fate.in_doubt == in_doubt])
        return "ok"

    def fault(self, moments):
        stops = ["stop", "stop", "call off", "call off"] if "background" in self.features else ["cancel"]
        kind = self.random.choice(["crash", "crash", "crash", *stops, "disk full", "outage", "blackout"])
        return Fault(kind, self.random.randrange(moments), then_new_prompt=self.chance(0.15))
