"""Who is asking, and what they may reach. Every rule of access is in this file."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import msgspec

from sekisho.errors import DefinitionError
from sekisho.transcript import Pending, Verdict

EVERY_ROLE = "*"
MAX_CHARS = 256


@dataclass(frozen=True)
class Identity:
    """A user, as your `authenticate` function knows them.

    Args:
        name: Unique within the tenant, and never reused. It owns threads, and the journal keeps it with each answer.
        tenant: Nobody reaches a run or a question of another tenant, whatever their roles.
        roles: The user can answer questions that name one of these, in anyone's thread. "*" stands for all roles.
        deps: `ctx.deps` for the user's own runs, when their request starts or resumes one.
        state: Merged into the thread's state with each of the user's prompts.
        sees_tools: The user sees the calls and results in their own threads, and why a rule ended a run.
        operator: The user sees tools, settles uncertain writes, and can open the page of anyone's run.
    """

    name: str
    _: KW_ONLY
    tenant: str = "default"
    roles: Collection[str] = ()
    deps: Any = field(default=None, repr=False)
    state: Any = field(default=None, repr=False)
    sees_tools: bool = False
    operator: bool = False

    def __post_init__(self) -> None:
        for each in (self.name, self.tenant):
            if not (isinstance(each, str) and 0 < len(each) <= MAX_CHARS and each.isprintable()):
                raise DefinitionError(f"A name or a tenant is 1 to {MAX_CHARS} printable characters, not {each!r}.")
        if isinstance(self.roles, str) or not all(isinstance(role, str) and role for role in self.roles):
            raise DefinitionError(f'roles= takes a list of names, such as ["staff"], not {self.roles!r}.')


def digest(*parts: str) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32]


class Access:
    """What one user may do in one service. Services that share a journal are told apart by their agents' names."""

    def __init__(self, service: str, user: Identity) -> None:
        self.user = user
        self.sees_tools = user.sees_tools or user.operator
        self.tenant_metadata = {"service": service, "tenant": user.tenant}
        self.metadata = {**self.tenant_metadata, "user": user.name}
        self.prefix = _prefix(self.metadata)

    def thread(self, name: str) -> str:
        """The journal's name for a thread that a client names. No choice of name can reach another user's."""
        return self.prefix + name

    def owns(self, thread: str) -> bool:
        return thread.startswith(self.prefix)

    def shares_tenant(self, thread: str, metadata: Mapping[str, str]) -> bool:
        return self.tenant_metadata.items() <= metadata.items() and is_served(thread, metadata)

    def may_answer(self, question: Pending | Verdict, thread: str) -> bool:
        """For a question within the user's tenant."""
        if question.role:
            return question.role in self.user.roles or EVERY_ROLE in self.user.roles
        return self.user.operator if question.kind == "uncertain" else self.owns(thread)


def is_served(thread: str, metadata: Mapping[str, str]) -> bool:
    """Whether the service made this thread. A fork copies a run's metadata, but does not belong to that user."""
    return thread.startswith(_prefix(metadata))


def _prefix(metadata: Mapping[str, str]) -> str:
    return digest(*(metadata.get(key, "") for key in ("service", "tenant", "user"))) + ":"
