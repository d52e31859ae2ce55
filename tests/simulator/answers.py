"""Questions and answers in the library's terms. Only this file knows that the first release had just booleans."""

import sekisho

TYPED = hasattr(sekisho, "Approve")
UncertainError = sekisho.UncertainError if TYPED else TimeoutError

PERSON = "aoi@example.com"
REJECTION = "Use the other card."


def require_approval(ctx, reason, role):
    ctx.require_approval(reason, **({"role": role} if TYPED and role else {}))


def question_id(pending):
    return pending.id if TYPED else pending.call.id


def role_of(pending):
    return (pending.role or None) if TYPED else None


def spelled(answer, edits=None):
    if not TYPED:
        return answer in ("approve", "took effect")
    match answer:
        case "approve":
            return sekisho.Approve(by=PERSON)
        case "edit":
            return sekisho.Approve(by=PERSON, args=edits)
        case "reject":
            return sekisho.Reject(REJECTION, by=PERSON)
        case "took effect":
            return sekisho.TookEffect("It went through.", by=PERSON)
        case "run again":
            return sekisho.RunAgain(by=PERSON)
