"""The arguments and outputs of generated tools and agents."""

from pydantic import BaseModel, ConfigDict, Field, field_validator

from sekisho.transcript import Call, Reply, ToolResult, User

CAP = 45  # What a rewriting hook lowers each amount to.
EDITED = 77  # The one amount that is left when a person edits a call.
DOLLARS = 3

FIRST, SECOND = "agent", "second"  # The agents that can have the conversation.
TRANSFER = "transfer_to_"
ANSWERED = "answered"  # The conversation of a run that an answer began.
HISTORY = "history"  # The first message of an imported history, and the ref of its calls.
SECRET = "SECRET-deps"
GIVEN, INVENTED = "t1", "t9"  # The first prompt has the one, and no prompt the other.


class Price(BaseModel):
    """Validating it twice gives a wrong value."""

    cents: int

    @field_validator("cents")
    @classmethod
    def from_dollars(cls, value):
        return value * 100


class Receipt(BaseModel):
    """It is not read back from what it is written as."""

    model_config = ConfigDict(frozen=True)
    text: str = Field(serialization_alias="fullText")


OUTPUTS = {"text": None, "receipt": Receipt, "receipts": list[Receipt]}


def arguments_for(step, plan, reference=""):
    """Only a model has a `reference` to pass."""
    args, passed = _own_arguments(step, plan), reference if step.passes else ""
    if "task" in args:
        return {"task": f"{step.ref} {passed}".strip()}
    if plan and plan.is_leaf and step.key:
        args["key"] = GIVEN if step.key == "given" else INVENTED
    return args | {step.passes: f"<{passed}>"} if plan and plan.is_leaf and passed else args


def _own_arguments(step, plan):
    match plan and plan.kind:
        case "agent":
            return {"task": step.ref}
        case "program":
            return {"code": step.ref}
        case "quarantine":
            return {"ref": step.ref, "amounts": list(step.amounts), "question": step.ref}
    match step.form:
        case "as text":
            return {"ref": step.ref, "amounts": [str(amount) for amount in step.amounts]}
        case "invalid":
            return {"ref": step.ref, "amounts": ["plenty"]}
        case "with price":
            return {"ref": step.ref, "amounts": list(step.amounts), "price": {"cents": DOLLARS}}
    return {"ref": step.ref, "amounts": list(step.amounts)}


def ref_of(args):
    return args.get("ref") or (args.get("task") or args["code"]).split()[0]


def amounts_of(args, scenario):
    """A sub-agent or a program takes only its ref, so rules judge it by the amounts of its step."""
    return tuple(args["amounts"]) if "amounts" in args else scenario.steps[ref_of(args)].amounts


def conversation_of(prompt):
    """Every prompt and task begins with a ref, but for the runtime's own."""
    return ANSWERED if prompt.startswith("[") else prompt.split(maxsplit=1)[0]


def value_for(ref, question):
    """What a person answers to `ctx.ask`."""
    return f"{question} of {ref}"


def history_for(scenario):
    """If its calls counted, they would meet every requirement and pass every total."""
    calls = tuple(Call(plan.name, plan.name, {"ref": HISTORY, "amounts": [1000]}) for plan in scenario.tools)
    results = (ToolResult(call.id, "Done.") for call in calls)
    return [User(HISTORY), Reply(calls=calls), *results, Reply("Anything else?")]
