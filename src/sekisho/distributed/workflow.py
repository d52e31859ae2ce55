"""All that Temporal knows of a run: its id, and that it needs a worker.

Prompts, decisions and results go through the journal instead. So nothing nears Temporal's limits on payloads and
histories, and an activity that is tried again has nothing that it could deliver twice.

Temporal replays recorded histories through this code, so its names and the order of its steps must stay as they are.
"""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

ACTIVITY = "sekisho.advance"
RETRIES = RetryPolicy(maximum_interval=timedelta(minutes=1), maximum_attempts=20)


@workflow.defn(name="sekisho.run", sandboxed=False)
class RunWorkflow:
    """Lasts until the run ends or pauses. A decision starts it again, so a paused run takes up nothing here."""

    def __init__(self) -> None:
        self._woken = False

    @workflow.signal
    def wake(self) -> None:
        """The journal has something new. Sent along with the start, in case the last workflow is only just ending."""
        self._woken = True

    @workflow.run
    async def run(self, run_id: str, takeover: float) -> None:
        while True:
            self._woken = False
            await workflow.execute_activity(
                ACTIVITY,
                run_id,
                start_to_close_timeout=timedelta(days=365),  # The run's budget sets its limit.
                heartbeat_timeout=timedelta(seconds=takeover),
                retry_policy=RETRIES,
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            )
            if not self._woken:
                return
