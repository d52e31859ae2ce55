"""What a run may spend. `run/account.py` holds it to that."""

from dataclasses import dataclass, replace

from sekisho.errors import DefinitionError


class _Unchosen(int):
    """A limit that nobody asked for."""


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The most that a run may spend, with its sub-agents. A step is one model call. None means no limit."""

    steps: int | None = _Unchosen(100)
    tokens: int | None = None
    usd: float | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and not limit >= 0:
                raise DefinitionError(f"Budget: {name} must be 0 or more, or None for no limit; it is {limit}.")


def shared(budget: Budget) -> Budget:
    """The budget for many runs together. The default step limit is meant for one."""
    return replace(budget, steps=None) if isinstance(budget.steps, _Unchosen) else budget
