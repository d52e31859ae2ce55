import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field

from sekisho import Agent, Context, DefinitionError, Harness, Tool, tool
from sekisho.context import Plan, Seal, ToolSearch, steps
from sekisho.harness import Flow
from sekisho.testing import ScriptedModel, lint


def found(subject, **options):
    return [(finding.rule, finding.place) for finding in lint(subject, **options).findings]


def made(name="get_order", summary="Get an order.", properties=None, **terms):
    schema = {"properties": properties or {}}
    return Tool.from_schema(
        name=name, summary=summary, schema=schema, handler=lambda **args: None, **{"effect": "read"} | terms
    )


def agent_of(*tools, **options):
    return Agent(ScriptedModel("Done."), tools=tools, **options)


REFUND = made("refund_order", "Refund an order.", effect="write", usage="For damaged goods.")


@dataclass
class Line:
    sku: str
    value: int


class Folder(BaseModel):
    name: str
    folders: list["Folder"]


def test_a_careful_contract_has_no_findings():
    @tool(usage="Only once the basket is complete.")
    def place_order(
        lines: list[Line],
        speed: Literal["slow", "fast"],
        folder: Folder,
        stock: dict[str, int],
        copies: Annotated[int, Field(le=5)],
        x: float,
        ctx: Context,
        note: str | None = None,
    ) -> str:
        """Place an order.

        Args:
            lines: What to buy.
            stock: Units by warehouse.
            copies: Of the invoice, at most 5.
            x: Metres east of the gate.
            note: For the driver.
        """

    assert found([place_order, made()]) == []


def test_a_careless_function_has_a_finding_and_a_fix_for_each_fault():
    def get_stuff(data: dict, args: list, thing: Any, city: str):
        """Get it."""

    report = lint(get_stuff)
    assert found(get_stuff) == [
        ("wrong-effect", "get_stuff"),
        *[("vague-parameter", f"get_stuff.{name}") for name in ("data", "args", "thing")],
        ("missing-description", "get_stuff.city"),
        *[("missing-type", f"get_stuff.{name}") for name in ("data", "args", "thing")],
    ]
    assert all(finding.fix in str(report) and finding.message in str(report) for finding in report.findings)


@pytest.mark.parametrize(
    ("name", "schema", "rule"),
    [
        ("input", {"type": "string", "description": "The input."}, "vague-parameter"),
        ("input", {"type": "string", "description": "Japanese text to translate."}, None),
        ("rows", {"type": "array", "items": {"type": "object"}, "description": "Rows."}, "missing-type"),
        ("orderId", {"type": "number", "description": "The order."}, "missing-type"),
        ("encoding", {"type": "string", "default": "utf-8"}, None),
        ("encoding", {"type": "string", "default": ""}, "missing-description"),
        ("price", {"type": "number", "description": "In yen."}, None),
        ("mode", {"type": "string", "description": "One of: fast, slow or off."}, "prose-constraint"),
        ("mode", {"type": "string", "description": "Options are:\n- add - adds\n- cut - cuts"}, "prose-constraint"),
        ("mode", {"enum": ["a", "b"], "type": "string", "description": "Either 'a' or 'b'."}, None),
        ("city", {"type": "string", "description": "Such as 'Oslo' or 'Lima'."}, None),
        ("size", {"type": ["integer", "null"], "description": "Per page (max 50)."}, "prose-constraint"),
        ("size", {"type": "integer", "maximum": 50, "description": "Per page (max 50)."}, None),
        ("sku", {"type": "string", "description": "Use the list_skus tool to find it."}, "unknown-tool"),
        ("sku", {"type": "string", "description": "Use the get_order tool to find it."}, None),
    ],
)
def test_parameters(name, schema, rule):
    assert found(made(properties={name: schema})) == ([(rule, f"get_order.{name}")] if rule else [])


def test_a_field_without_a_type_is_found_inside_a_referenced_model():
    class Item(BaseModel):
        extras: dict

    @tool(effect="read")
    def quote(items: list[Item] | None) -> int:
        """Quote a price.

        Args:
            items: What to price.
        """

    assert found(quote) == [("missing-type", "quote.items.extras")]


def test_a_write_needs_a_usage_a_guard_or_a_hook():
    class Checks(Harness):
        def before_tool(self, call, ctx): ...

    bare, guarded = (made("delete_order", "Delete an order.", effect="write") for _ in range(2))
    guarded.guard(lambda: None)
    assert found(bare) == [("bare-write", "delete_order")]
    assert "impossible to undo" in lint(bare).findings[0].message
    assert found(guarded) == found(bare.replace(usage="For tests.")) == found(agent_of(bare, harness=[Checks()])) == []


@pytest.mark.parametrize(
    ("name", "hints", "fix"),
    [
        ("add_star", {"destructiveHint": False}, None),
        ("add_star", {}, "set destructiveHint to false"),
        ("add_star", {"destructiveHint": True}, "Add a guard"),
        ("delete_star", {"destructiveHint": False}, "Add a guard"),
    ],
)
def test_an_mcp_write_that_is_declared_harmless_needs_no_usage(name, hints, fix):
    findings = lint({"name": name, "description": "Stars.", "annotations": {"readOnlyHint": False} | hints}).findings
    assert [fix in finding.fix for finding in findings] == ([True] if fix else [])


def test_conditions_that_only_a_description_states_need_a_guard():
    cases = {name: {"type": "string", "description": f"Required when moving to a {name}."} for name in ("city", "port")}
    for each in (REFUND.replace(usage="Confirm with the user first."), made(properties=cases)):
        assert found(each) == [("prose-constraint", each.name)]
        each.guard(lambda: None)
        assert found(each) == []


@pytest.mark.parametrize(
    ("name", "effect", "wrong"),
    [("deleteUser", "read", True), ("list_users", "write", True), ("get_or_create_user", "write", False)],
)
def test_an_effect_that_the_name_contradicts(name, effect, wrong):
    assert found(made(name, effect=effect, usage="For admins.")) == [("wrong-effect", name)] * wrong


def test_a_requirement_that_can_never_be_met():
    needy = made(requires=["log_in"])
    assert found(agent_of(needy)) == [("unknown-tool", "get_order")]
    assert found(needy) == found(agent_of(needy, made("log_in", "Log in."))) == []


@pytest.mark.parametrize(
    ("first", "second", "alike"),
    [
        (("search_docs", "Search the company documents."), ("find_docs", "Find company documents."), True),
        (("kitei", "社内の規程文書を検索します。"), ("bunsho", "社内の規程文書を検索する。"), True),
        (("get_order", "Get an order by its id."), ("get_user", "Get a user by its id."), False),
        (
            ("list_alerts", "List open security alerts of a team."),
            ("list_org_alerts", "List open security alerts of a team organization."),
            False,
        ),
    ],
)
def test_similar_summaries(first, second, alike):
    assert found([made(*first), made(*second)]) == [("similar-summaries", second[0])] * alike
    assert found([made(*first, usage="For staff."), made(*second, usage="For guests.")]) == []


def test_the_rarer_spelling_of_a_parameter():
    def with_id(name, spelling):
        return made(f"get_{name}", f"Get a {name}.", {spelling: {"type": "string", "description": "Whose."}})

    tools = [with_id("cart", "userId"), with_id("bill", "user_id"), with_id("plan", "user_id")]
    assert found(tools) == [("inconsistent-name", "get_cart.userId")]


@pytest.mark.parametrize(
    ("sentence", "rule", "fix"),
    [
        ("Call refund_order for returns.", "tool-in-instructions", "usage="),
        ("返品にはrefund_orderを使います。", "tool-in-instructions", "usage="),
        ("Use the `search` first.", "tool-in-instructions", "usage="),
        ("Never give back more than $500.", "rule-in-instructions", "in a guard"),
        ("10万円を超える返金は禁止です。", "rule-in-instructions", "in a guard"),
        ("Only managers may do this.", "rule-in-instructions", "disable_tool"),
        ("Always ask for confirmation first.", "rule-in-instructions", "require_approval"),
        ("Do not refund a gift.", "rule-in-instructions", "guard"),
        ("Search widely, and never guess.", None, None),
        ("Always answer in at most 100 words.", None, None),
        ("You handle refunds for a shop.", None, None),
    ],
)
def test_instructions(sentence, rule, fix):
    agent = agent_of(REFUND, made("search", "Search the help pages."), instructions=f"Be kind.\nBe brief. {sentence}")
    assert found(agent) == ([(rule, "instructions:2")] if rule else [])
    assert all(fix in each.fix and f'"{sentence}"' in each.message for each in lint(agent).findings)


def test_subagents_and_inner_tools_are_read_and_the_runtimes_own_tools_only_counted():
    clerk = agent_of(REFUND, instructions="Use refund_order.").as_tool(name="clerk", summary="Handle a return.")
    outer = made("code", "Run code.", inner=[made("list_users", "List users.", effect="write")])
    agent = agent_of(clerk, outer, context=[Plan(), ToolSearch()])
    assert found(agent) == [("wrong-effect", "list_users"), ("tool-in-instructions", "clerk.instructions:1")]
    assert set(lint(agent).tokens) == {"clerk", "code", "list_users", "refund_order", "update_plan", "search_tools"}


def test_tokens_are_those_of_the_request_and_the_dearest_comes_first():
    agent = agent_of(REFUND, made(usage="Mind the details. " * 300))
    report = lint(agent)
    assert list(report.tokens) == ["get_order", "refund_order"]
    assert sum(report.tokens.values()) == next(steps(agent.run("Hello.").transcript)).tokens["tools"]
    assert found(agent) == [("costly-definition", "get_order")]


def test_a_habit_is_one_finding_and_each_place_can_be_ignored():
    sloppy = made(properties={name: {"type": "string"} for name in ("city", "street", "zip", "zone")})
    (finding,) = lint(sloppy).findings
    assert (finding.place, finding.also) == ("get_order.city", ("get_order.street", "get_order.zip", "get_order.zone"))
    assert [place for _, place in found(sloppy, ignore=["missing-description:*.z*"])] == [
        finding.place,
        finding.also[0],
    ]
    assert found(sloppy, ignore="missing-description") == found(sloppy, ignore=["missing-description:get_order"]) == []
    assert found(sloppy, ignore=["missing-description:get", "bare-write"]) == found(sloppy)
    with pytest.raises(DefinitionError, match=r"no rule 'vague' to ignore.*vague-parameter"):
        lint(sloppy, ignore=["vague"])


SCHEMA = {"type": "object", "properties": {"data": {"type": "string"}}}


@pytest.mark.parametrize(
    "subject",
    [
        {"name": "a.b", "inputSchema": SCHEMA},
        {"tools": [{"name": "a.b", "input_schema": SCHEMA}]},
        [{"type": "function", "function": {"name": "a.b", "description": None, "parameters": SCHEMA}}],
    ],
)
def test_json_definitions_in_each_format(subject):
    assert found(subject) == [("vague-parameter", "a.b.data"), ("missing-description", "a.b")]


@pytest.mark.parametrize(
    "part",
    [True, None, {"$ref": "#/properties/city"}, {"$ref": "#/nowhere"}, {"anyOf": [{"$ref": "#/properties/city"}] * 9}],
)
def test_a_broken_or_circular_schema_is_a_finding(part):
    definition = {"name": "get_map", "description": "Get a map.", "parameters": {"properties": {"city": part}}}
    assert ("missing-type", "get_map.city") in found(definition)


@pytest.mark.parametrize(
    "subject", ["tools.json", [3], [{"description": "Nameless."}], {"name": "a", "parameters": [1]}]
)
def test_what_is_no_tool_is_refused(subject):
    with pytest.raises(DefinitionError, match=r"is not a tool|is no tool definition"):
        lint(subject)


def test_the_github_definitions(data):
    report = lint(json.loads((data / "github-mcp/tools.json").read_bytes()))
    places = {(finding.rule, finding.place) for finding in report.findings}
    assert (len(report.tokens), len(report.findings)) == (117, 19)
    assert places >= {
        ("unknown-tool", "label_write"),
        ("similar-summaries", "sub_issue_write"),
        ("prose-constraint", "sub_issue_write.method"),
        ("prose-constraint", "projects_list.per_page"),
        ("costly-definition", "projects_write"),
    }


def test_a_tool_that_sends_must_say_what_is_trusted():
    @tool(effect="read", sends=True)
    def fetch_page(url: str) -> str:
        """Fetch a page.

        Args:
            url: Its address.
        """

    assert [(each.rule, each.place) for each in lint(fetch_page).findings] == [("unmarked-send", "fetch_page")]
    assert not lint(fetch_page.replace(trusted=["url"])).findings


def test_a_missing_flow_is_found_on_the_tools_that_it_leaves_open():
    text = {"text": {"type": "string", "description": "What to write."}}
    post = made("post_note", "Post a note.", text, effect="write", usage="When asked to.")
    tools = [post, made("get_order", "Get an order.", text)]
    assert found(agent_of(*tools, context=[Seal()])) == [("missing-flow", "post_note")]
    assert found(agent_of(*tools, context=[Seal()], harness=[Flow()])) == found(agent_of(*tools)) == []
    clerk, careful = agent_of(*tools, name="clerk"), {"context": [Seal()], "harness": [Flow()]}
    assert found(agent_of(handoffs=[clerk], **careful)) == [("missing-flow", "post_note")]
    assert ("missing-flow", "post_note") not in found(agent_of(clerk.as_tool(summary="Take notes."), **careful))
    (finding,) = lint(agent_of(handoffs=[clerk], harness=[Flow()])).findings
    assert "'clerk' has no Flow" in finding.message
    marked = post.replace(trusted=["text"])
    assert found(agent_of(marked)) == [("missing-flow", "post_note")]
    assert found(agent_of(marked, harness=[Flow()])) == found(marked) == []


def test_an_agent_that_is_handed_to_is_checked_too():
    @tool(usage="When asked to.")
    def refund() -> None:
        """Refund the order."""

    billing = Agent(ScriptedModel(), instructions="Never refund more than $100.", tools=[refund], name="billing")
    findings = lint(Agent(ScriptedModel(), handoffs=[billing])).findings
    assert [(each.rule, each.place) for each in findings] == [("rule-in-instructions", "billing.instructions:1")]
