"""What the model sees: the view, the policies that shape it, and an account of each request."""

from sekisho.context.accounting import Step, steps
from sekisho.context.disclosure import ToolSearch
from sekisho.context.plan import Plan
from sekisho.context.results import Mask, Offload
from sekisho.context.seal import Seal
from sekisho.context.skills import Skills
from sekisho.context.summary import Summarize
from sekisho.context.view import ShowState, View
from sekisho.context.window import Window

__all__ = [
    "Mask",
    "Offload",
    "Plan",
    "Seal",
    "ShowState",
    "Skills",
    "Step",
    "Summarize",
    "ToolSearch",
    "View",
    "Window",
    "steps",
]
