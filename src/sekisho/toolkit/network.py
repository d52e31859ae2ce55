"""The ping tool. Its argument is validated as a host, so it can never be an option or a command."""

import asyncio
import os
import shutil
from typing import Annotated

from pydantic import AfterValidator, Field

from sekisho import ToolError, tool
from sekisho.sandbox.hosts import canonical_host

GRACE_SECONDS = 5


@tool(
    effect="read",
    sends=True,  # Looking a name up tells it to whoever runs its domain.
    trusted=["host"],
    usage="For whether a host can be reached, and how quickly. It says nothing of ports or services.",
    evaluation="Many hosts ignore ping, so no reply does not prove that one is down. Try another before you conclude.",
)
async def ping(
    host: Annotated[str, AfterValidator(canonical_host)], count: Annotated[int, Field(ge=1, le=10)] = 3
) -> str:
    """Send echo requests to a host, and report the replies.

    Args:
        host: A host name or an IP address.
        count: How many requests to send.
    """
    if not (program := shutil.which("ping")):
        raise ToolError("The ping program is not installed. On Debian or Ubuntu, install iputils-ping.")
    process = await asyncio.create_subprocess_exec(
        *(program, "-n", "-c", str(count), "--", canonical_host(host)),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env={"LC_ALL": "C", "PATH": os.environ.get("PATH", "")},
    )
    assert process.stdout
    printed = bytearray()
    try:
        async with asyncio.timeout(count + GRACE_SECONDS):  # Each system spells ping's own time limit differently.
            async for line in process.stdout:
                printed += line
            await process.wait()
    except TimeoutError:
        printed += f"Stopped after {count + GRACE_SECONDS} s. Any request not shown above got no reply.".encode()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    return printed.decode(errors="replace").strip()
