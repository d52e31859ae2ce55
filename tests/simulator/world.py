"""The world, which outlives crashes, and a process, which does not."""

import asyncio
import contextlib
from dataclasses import replace

from sekisho import JournalError, SekishoError
from sekisho.journal import open_journal
from sekisho.transcript import Reply, ToolResult, User
from tests.simulator.arguments import ANSWERED, HISTORY, SECRET
from tests.simulator.record import Asked, Broke, Injected, Prompted, Record

DISK_FULL = "The simulated disk is full."


class World:
    def __init__(self, scenario, faults):
        self.scenario, self.record = scenario, Record(scenario)
        self.calls = {}  # The latest call with each ref.
        self.by_id = {}
        self.waiting = {}  # By id, the calls that have been left waiting.
        self.followed = {}  # By run, what its reader has seen.
        self.landed = set()  # The refs of the writes that took effect.
        self.keys = set()  # Their idempotency keys.
        self.had_trouble = set()  # The network fails a write only once.
        self.faults = {fault.moment: fault for fault in faults}
        self.moments = 0
        self.has_saved = False
        self.latest_fault = None
        self.first_model_down = False
        self.blackout_due = False

    def note(self, event):
        self.record.add(event, asyncio.get_running_loop().time())


class Process:
    """All that a generated agent does goes through its process. A dead one stores nothing and changes nothing."""

    def __init__(self, world):
        self.world, self.scenario = world, world.scenario
        self.journal = open_journal(None)
        self.alive = True
        self.tasks = []  # The calls of `arun` and `aresume` that are under way.
        self.deps = {"secret": SECRET}
        self.agent = self.run_id = None  # For a run in the background.
        self.stoppers = []  # The calls of `stop` and `cancel` that are under way.
        self.lost_a_save = False
        self._disk_full = False
        self._saving = asyncio.Lock()

    def note(self, event):
        self.check_alive()
        self.world.note(event)

    def note_call(self, call_id, step, labels, *, by, reply_to=None):
        """`by` is the ref of the turn or call whose script has the step."""
        inside = self.world.calls.get(by)
        conversation = by if reply_to else inside.conversation
        labels = labels | inside.labels if inside else labels
        agent = inside.agent if inside else reply_to.agent
        self._note_call(Asked(call_id, step.ref, step.tool, labels, conversation, inside, reply_to, agent))

    def _note_call(self, call):
        self.note(call)
        self.world.calls[call.ref] = self.world.by_id[call.id] = call

    def observe(self, run_id, entry):
        """Note the runs and calls that the runtime begins by itself."""
        world = self.world
        if not self.alive:
            return
        if type(entry) is User and entry.from_runtime:
            self.note(Prompted(ANSWERED))
        elif type(entry) is ToolResult and entry.status == "waiting":
            world.waiting[entry.call_id] = world.by_id[entry.call_id]
        elif type(entry) is Reply:
            for old, call in zip(map(world.waiting.get, entry.repeats), entry.calls, strict=False):
                turn = world.record.all(Prompted)[-1].turn
                self._note_call(replace(old, id=call.id, conversation=turn, reply_to=None, repeats=old))

    def check_context(self, ctx, calls=()):
        if ctx.deps is not self.deps:
            self.note(Broke("deps lost", f"A context had the deps {ctx.deps!r}."))
        if any(call.args.get("ref") == HISTORY for call in calls):
            self.note(Broke("history counted", "A rule found an imported call in ctx.calls."))

    def check_alive(self):
        if not self.alive:
            raise asyncio.CancelledError

    async def spend(self, seconds):
        """Take some time, in which a fault may strike."""
        if self._moment() or seconds:
            await asyncio.sleep(seconds)
        self.check_alive()

    def watch_saves(self):
        take = self.journal.writer

        @contextlib.asynccontextmanager
        async def writer(thread):
            async with self._saving:  # A database finishes an append before it gives the thread to anyone else.
                pass
            async with take(thread) as held:
                append = held.append
                held.append = lambda run_id, entries: self._save(append, run_id, entries)
                if self.scenario.save_seconds:
                    held.waits = True  # As a database's writer does.
                yield held

        self.journal.writer = writer

    async def _save(self, append, run_id, entries):
        self._moment()
        if self.scenario.save_seconds:
            async with self._saving:
                await asyncio.sleep(self.scenario.save_seconds)
        if self._disk_full:
            self._disk_full, self.lost_a_save = False, True
            raise JournalError(DISK_FULL)
        if self.alive:
            await append(run_id, entries)
            self.world.has_saved = True
            self._moment()

    def _moment(self):
        """Let the fault that is due strike. True if there was one."""
        if not self.alive:
            return False
        world = self.world
        fault, world.moments = world.faults.get(world.moments), world.moments + 1
        if fault:
            world.latest_fault = fault
            world.note(Injected(fault.kind))
            self._strike(fault.kind)
        return bool(fault)

    def _strike(self, kind):
        match kind:
            case "crash" | "cancel":
                self.alive = kind != "crash"
                for task in self.tasks:
                    task.cancel()
            case "stop" | "call off":
                self.stoppers.append(asyncio.create_task(self._stop(by_client=kind == "call off")))
            case "disk full":
                self._disk_full = True
            case "outage":
                self.world.first_model_down = not self.world.first_model_down
                self.world.blackout_due = not self.scenario.fallback
            case "blackout":
                self.world.blackout_due = True

    async def _stop(self, *, by_client):
        with contextlib.suppress(SekishoError):  # The disk may be full, or the thread taken by a run that is starting.
            await (self.agent.cancel(self.run_id) if by_client and self.run_id else self.agent.stop())
