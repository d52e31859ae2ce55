"""The run at a glance: how it ended, what it cost, who took part, and what was refused."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from sekisho import Usage
from sekisho.cli.page.markup import Html, code, dollars, duration, gist, h, prose
from sekisho.cli.page.outline import AgentNode, CallNode, Outline, VerdictNode
from sekisho.cli.page.timeline import PROBLEMS, VERDICTS, badge
from sekisho.cli.questions import Question
from sekisho.cli.text import as_text, counted


def header(run: Outline) -> Html:
    facts = [
        run.started.run_id,
        ", ".join(dict.fromkeys(step.requested.model for step in run.steps)),
        f"turn {run.turn} of its thread" if run.turn > 1 else "",
        f"{datetime.fromtimestamp(run.started.time, UTC):%Y-%m-%d %H:%M:%S} UTC",
    ]
    return h(
        "header",
        h("p.facts", h("b.brand", "Sekisho"), (h("span", fact) for fact in facts if fact)),
        h("h1", gist(run.prompt, 200), dir="auto"),
        h("div.ending", badge(run.agent.status), _ending(run)),
        run.agent.status != "paused" and run.questions.open and h("div.ending", badge("waiting"), _waiting(run)),
        h("dl.figures", _figures(run)),
    )


def _ending(run: Outline) -> Html:
    if not (finished := run.agent.finished):
        return prose("The run is still going, or its process died.")
    if finished.status == "done":
        return prose(finished.output) if isinstance(finished.output, str) else code(as_text(finished.output), "json")
    return _waiting(run) if finished.status == "paused" and run.questions.open else prose(finished.reason)


def _waiting(run: Outline) -> Html:
    def item(question: Question) -> Html:
        role = question.verdict.role and f", for {question.verdict.role}"
        return h("li", h("code", question.call.name), f" {question.id}{role}: {question.verdict.reason}")

    return h("ul.waiting", map(item, run.questions.open))


def _figures(run: Outline) -> list[Html]:
    usage, calls = run.agent.usage, run.calls.values()
    own = sum(not step.agent.above for step in run.steps)
    figures: list[tuple[str, str, Sequence[str]]] = [
        ("Steps", f"{len(run.steps):,}", _listed({"by sub-agents": len(run.steps) - own})),
        ("Calls", f"{len(calls):,}", list(_problems(run))),
        ("Tokens in", f"{usage.input_tokens:,}", _listed({"cached": usage.cached_tokens})),
        ("Tokens out", f"{usage.output_tokens:,}", _listed({"reasoning": usage.reasoning_tokens})),
        ("Cost", *(("–", "no price known") if usage.usd is None else (dollars(usage.usd), ""))),
        ("Time", duration(run.seconds), ""),
    ]
    return [h("div", h("dt", name), h("dd", value, h("small", note))) for name, value, note in figures]


def _problems(run: Outline) -> Iterator[Html]:
    """Each leads to the first such call or, with the script, filters for them all."""
    for status, name in PROBLEMS.items():
        if found := [node for node in run.calls.values() if node.status == status]:
            yield h("a", f"{len(found):,} {name}", href=f"#{found[0].anchor}", data_filter=f"is:{name}")


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def sidebar(run: Outline) -> Html:
    verdicts = [_verdict(each) for each in run.verdicts.values()]
    return h(
        "aside",
        h("a.skip", "Skip to the timeline", href="#timeline"),
        _card("Agents", h("ul.tree", _agent(run.agent))),
        _card(
            f"Verdicts · {len(verdicts):,}" if verdicts else "Verdicts",
            h("ul.verdicts", verdicts) if verdicts else h("p.quiet", "Nothing was refused or held."),
        ),
        run.calls and _card("Tools", _tools(run)),
        id="sidebar",
        tabindex=-1,
    )


def _verdict(node: VerdictNode) -> Html:
    """One call: how it came out, then each question with its answer, then any refusal."""
    step = f" · step {node.step}" if node.step else ""
    lines: list[Html] = []
    for question in node.questions:
        lines += [h("span.reason", gist(question.verdict.reason)), h("span.answer", gist(question.outcome_in_words))]
        lines += [h("span.reason", gist(question.answer_in_words))] if question.answer_in_words else []
    if node.refusal:
        lines.append(h("span.reason", gist(node.refusal.reason)))
    rules = node.refusal.by if node.refusal else dict.fromkeys(by for each in node.questions for by in each.verdict.by)
    lines.append(h("small", "by " if node.refusal else "held by ", ", ".join(rules) or "the runtime", step))
    name = h("span.line", h("code", node.call.name if node.call else "the run"), badge(_outcome(node)))
    return h("li", h("a", name, lines, href=f"#{node.anchor}"))


def _outcome(node: VerdictNode) -> str:
    if node.refusal:
        return VERDICTS[node.refusal.kind]
    outcomes = [each.outcome for each in node.questions if each.outcome != "withdrawn"] or ["withdrawn"]
    return next((each for each in ("rejected", "waiting", "expired", "dropped") if each in outcomes), outcomes[-1])


def _card(title: str, content: Html) -> Html:
    return h("section.card", h("div.heading", h("h2", title)), h("div.scroll", content))


def _agent(agent: AgentNode) -> Html:
    name = h("span.line", h("b", " → ".join([agent.name, *agent.handed_to])), badge(agent.status))
    link = h(
        "a",
        name,
        agent.above and h("span.task", gist(agent.task)),
        h("small", _spend(agent.usage)),
        href=f"#{agent.anchor}",
    )
    return h("li", link, agent.below and h("ul", map(_agent, agent.below)))


def _spend(usage: Usage) -> str:
    price = "" if usage.usd is None else f" · {dollars(usage.usd)}"
    return f"{counted(usage.requests, 'step')} · {counted(usage.total_tokens, 'token')}{price}"


def _tools(run: Outline) -> Html:
    by_name: defaultdict[str, list[CallNode]] = defaultdict(list)
    for node in run.calls.values():
        by_name[node.call.name].append(node)
    seconds = {name: sum(map(_seconds_running, nodes)) for name, nodes in by_name.items()}
    rows = (
        h(
            "tr",
            h("td", h("a", h("code", gist(name, 64)), href=f"#{by_name[name][0].anchor}")),
            h("td", f"{len(by_name[name]):,}×"),
            h("td", duration(seconds[name]) if any(node.called for node in by_name[name]) else "not run"),
        )
        for name in sorted(seconds, key=seconds.__getitem__, reverse=True)
    )
    return h("table", rows)


def _seconds_running(node: CallNode) -> float:
    return sum(row.end - row.start for row in (*node.earlier, node) if row.called)
