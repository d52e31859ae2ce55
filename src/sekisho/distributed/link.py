"""What a client and a worker must agree on: the server, the queue and the journal."""

import contextlib
from collections.abc import Iterator

from temporalio import client
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError

from sekisho.agent import Agent
from sekisho.errors import DefinitionError, SekishoError

DEFAULT_ADDRESS = "localhost:7233"


class TemporalLink:
    def __init__(self, agent: Agent, temporal: str | client.Client | None, queue: str | None) -> None:
        if not agent.journal.durable:
            raise DefinitionError(
                "Clients and workers must share a journal, and this agent's is in memory. Give it a postgresql:// URL."
            )
        self.queue = queue or f"sekisho-{agent.name}"
        self._temporal = temporal

    async def connect(self) -> client.Client:
        if not isinstance(self._temporal, client.Client):
            settings = ClientConfig.load_client_connect_config()
            address = settings["target_host"] = self._temporal or settings.get("target_host") or DEFAULT_ADDRESS
            try:
                self._temporal = await client.Client.connect(**settings)
            except (RuntimeError, ValueError) as error:
                raise SekishoError(
                    f"Cannot reach Temporal at {address.rpartition('@')[2]}. Check that it is up, and that the "
                    "address is its HOST:PORT. For a trial, run: temporal server start-dev"
                ) from error
        return self._temporal


@contextlib.contextmanager
def explained(remedy: str) -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        raise SekishoError(f"A request to Temporal failed: {error.message.rstrip('.')}. {remedy}") from error
