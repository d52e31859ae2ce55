"""Users' types come back from a journal as they went in. Each run here is gone on with by a new agent, from a file."""

import datetime
import json
import tempfile
import uuid
from pathlib import Path
from typing import Annotated, Any

import pytest
from hypothesis import given, settings
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, SecretStr, field_validator, model_validator

from sekisho import Agent, Context, Harness, SekishoError, tool
from sekisho.context import ShowState
from sekisho.testing import ScriptedModel, call
from tests.checks import results, text_of
from tests.tools.generated import models_with_json

Cents = Annotated[int, AfterValidator(lambda dollars: dollars * 100)]


class Receipt(BaseModel):
    name: str = Field(serialization_alias="fullName")
    cents: Cents = Field(le=10_000)
    margin: int = Field(exclude=True)


class Login(BaseModel):
    user: str
    token: SecretStr


RECEIPT = Receipt(name="Aoi", cents=5, margin=987)
LOGIN = Login(user="aoi", token="hunter2")


def giving(value, **terms):
    def get():
        """Get."""
        return value

    get.__annotations__["return"] = type(value)
    return tool(get, **terms)


def pausing():
    wait = tool(lambda: None, name="wait", summary="Wait.")
    wait.guard(lambda ctx: ctx.require_approval("Sure?"))
    return wait


def across_a_pause(journal, tools, first, agent_state=None, **options):
    paused = Agent(ScriptedModel(first), tools=tools, journal=journal, state=agent_state).run("Go.", **options)
    again = Agent(ScriptedModel("ok"), tools=tools, journal=journal, state=agent_state)
    return again.resume(paused.run_id, {each.call.id: True for each in paused.pending})


def from_a_step(journal, step, **args):
    """What a workflow gets from a step before a pause and after it, and the run."""
    got, wait = [], pausing()

    @tool(effect="workflow")
    async def flow(ctx: Context) -> None:
        """Go."""
        got.append(await ctx.call(step, **args))
        await ctx.call(wait)

    return got, across_a_pause(journal, [flow], call("flow"))


@settings(max_examples=40)
@given(models_with_json())
def test_any_model_is_the_same_as_an_answer_a_result_and_a_state(generated):
    kind, text = generated[0], json.dumps(generated[1])
    value = kind.model_validate_json(text)
    with tempfile.TemporaryDirectory() as folder:
        journal = Path(folder, "runs.db")
        for model in (ScriptedModel(text), ScriptedModel()):
            assert Agent(model, journal=journal).run("Go.", output=kind, run_id="r").output == value
        assert from_a_step(journal, giving(value))[0] == [value, value]
        helper = Agent(ScriptedModel(text)).as_tool(name="helper", summary="Help.", output=kind)
        assert from_a_step(journal, helper, task="Go.")[0] == [value, value]
        assert across_a_pause(journal, [pausing()], call("wait"), kind, state=value).state == value


@pytest.mark.parametrize("output", [Receipt, None])
def test_a_final_tools_result_is_the_answer_and_is_made_once(tmp_path, output):
    for model in (ScriptedModel(call("get")), ScriptedModel()):
        agent = Agent(model, tools=[giving(RECEIPT, final=True)], journal=tmp_path / "runs.db")
        assert (result := agent.run("Go.", output=output, run_id="r")).output == RECEIPT
    assert [each.text for each in results(result)] == ['{"fullName":"Aoi","cents":500}']


@pytest.mark.parametrize(("output", "text", "value"), [(Cents, "2", 200), (list[Cents], "[2]", [200])])
def test_a_verifier_does_not_have_the_answer_transformed_again(output, text, value):
    class Content(Harness):
        def before_finish(self, answer, ctx):
            pass

    assert Agent(ScriptedModel(text), harness=[Content()]).run("Go.", output=output).output == value


def test_a_secret_that_a_step_returns_is_not_stored_and_is_never_asterisks(tmp_path):
    got, result = from_a_step(tmp_path / "runs.db", giving(LOGIN))
    assert got == [LOGIN] and "token: a secret is never stored" in results(result)[-1].text
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.iterdir() if file.is_file())


def test_a_secret_in_an_answer_is_read_again_from_the_reply(tmp_path):
    for model in (ScriptedModel('{"user": "aoi", "token": "hunter2"}'), ScriptedModel()):
        assert Agent(model, journal=tmp_path / "runs.db").run("Go.", output=Login, run_id="r").output == LOGIN


def test_but_not_if_a_hook_or_a_tool_supplied_it(tmp_path):
    class Fill(Harness):
        def before_finish(self, answer, ctx):
            answer.token = SecretStr("hunter2")

    agents = {
        "hook": Agent(ScriptedModel('{"user": "aoi", "token": "?"}'), harness=[Fill()], journal=tmp_path / "runs.db"),
        "tool": Agent(ScriptedModel(call("get")), tools=[giving(LOGIN, final=True)], journal=tmp_path / "runs.db"),
    }
    for run_id, agent in agents.items():
        assert agent.run("Go.", output=Login, run_id=run_id).output == LOGIN
        with pytest.raises(SekishoError, match="token: a secret is never stored"):
            Agent(ScriptedModel(), journal=tmp_path / "runs.db").run("Go.", output=Login, run_id=run_id)
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.iterdir() if file.is_file())


def test_an_answer_whose_type_has_changed_is_not_handed_back_as_a_dict():
    agent = Agent(ScriptedModel('{"user": "aoi"}'))
    agent.run("Go.", output=dict[str, str], run_id="r")
    with pytest.raises(SekishoError, match=r"does not fit .*Receipt"):
        agent.resume("r", output=Receipt)


class Cart(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    limit: Cents = 0
    note: Any = None
    margin: int = Field(0, exclude=True)
    key: SecretStr = SecretStr("hunter2")


def changing(action):
    def act(ctx: Context):
        """Act."""
        return action(ctx.state)

    return tool(act)


def act_on(kind, action, state=None):
    return Agent(ScriptedModel(call("act"), "ok"), tools=[changing(action)], state=kind).run("Go.", state=state)


def test_a_state_given_as_a_dict_is_validated_once_and_its_defaults_stay():
    agent = Agent(ScriptedModel("ok", repeat=True), state=Cart)
    states = [agent.run("Go.", thread="t", state=state).state for state in (None, {"limit": 2}, {"margin": 1}, None)]
    assert [each.limit for each in states] == [0, 200, 200, 200] and len({each.id for each in states}) == 1


def test_a_state_given_as_a_dict_may_use_aliases():
    assert Agent(ScriptedModel("ok"), state=Quote).run("Go.", state={"dollars": 3}).state.cents == 300


def test_a_state_keeps_what_a_tool_puts_in_it():
    def change(cart):
        cart.limit, cart.note, cart.margin = 250, {"on": datetime.date(2027, 1, 2)}, 7

    result = act_on(Cart, change, Cart(limit=1))
    assert (result.state.limit, result.state.note, result.state.margin) == (250, {"on": datetime.date(2027, 1, 2)}, 7)
    assert result.state.key.get_secret_value() == "hunter2" and "hunter2" not in repr(result.transcript)


def test_validators_that_tidy_or_derive_still_follow_a_change():
    class Order(BaseModel):
        email: str = ""
        prices: list[int] = Field([], max_length=2)
        total: int = 0

        @field_validator("email")
        @classmethod
        def lower(cls, email):
            return email.lower()

        @model_validator(mode="after")
        def add_up(self):
            self.total = sum(self.prices)
            return self

    state = act_on(Order, lambda order: (order.prices.append(3), setattr(order, "email", "A@B"))).state
    assert (state.email, state.total) == ("a@b", 3)
    refused = act_on(Order, lambda order: order.prices.extend([1, 2, 3]))
    assert refused.state == Order() and "at most 2" in results(refused)[0].text


def test_what_a_state_cannot_store_is_refused_at_once():
    with pytest.raises(SekishoError, match="At token, a secret is never stored"):
        act_on(Login, print, LOGIN)
    result = act_on(Cart, lambda cart: setattr(cart, "note", RECEIPT))
    assert result.state.note is None and "At note, a value of the type Receipt" in results(result)[0].text


def test_the_model_is_not_shown_what_a_state_excludes():
    model = ScriptedModel("ok")
    Agent(model, context=[ShowState()]).run("Go.", state=RECEIPT)
    assert '{"name":"Aoi","cents":500}' in text_of(model.requests[0])


class Quote(BaseModel):
    cents: Cents = Field(validation_alias="dollars")


def test_an_answer_that_a_process_without_its_type_took_is_validated_once(tmp_path):
    options = {"tools": [pausing()], "journal": tmp_path / "runs.db"}
    paused = Agent(ScriptedModel(call("wait")), **options).run("Go.", output=Quote)
    Agent(ScriptedModel('{"dollars": 3}'), **options).resume(paused.run_id, {paused.pending[0].call.id: True})
    assert Agent(ScriptedModel(), **options).resume(paused.run_id, output=Quote).output.cents == 300


def test_a_rewrite_leaves_the_other_arguments_alone():
    @tool
    def buy(price: Annotated[int, BeforeValidator(lambda text: int(text.removeprefix("$")))], count: int) -> int:
        """Buy."""
        return price * count

    class JustOne(Harness):
        def before_tool(self, call, ctx):
            return call.with_args(count=1)

    agent = Agent(ScriptedModel(call("buy", price="$5", count=2), "ok"), tools=[buy], harness=[JustOne()])
    assert results(agent.run("Go."))[0].text == "5"


def test_a_sub_agents_task_is_the_same_data_as_a_result():
    helper = Agent(model := ScriptedModel("ok")).as_tool(name="helper", summary="Help.", input=set[str])
    Agent(ScriptedModel(call("helper", task=list("edcba")), "ok"), tools=[helper]).run("Go.")
    assert model.requests[0].messages[0].text == '["a","b","c","d","e"]'
