"""ping, for a host that can only ever be a host."""

import asyncio
import contextlib
import ipaddress
import os
import re
import shutil
from typing import Annotated

from pydantic import AfterValidator, Field

from sekisho import ToolError, tool

LABEL = r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?"
NAME = re.compile(rf"(?:{LABEL}\.)*{LABEL}\.?")
NUMBER = re.compile(r"\d+|0x[0-9a-f]*")
GRACE_SECONDS = 5


def _host(given: str) -> str:
    """One spelling for each host, so that a user's guard sees what ping will get."""
    host = given.strip()
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        if re.fullmatch(r"[\w.-]*", getattr(address, "scope_id", None) or "", re.ASCII):
            return str(getattr(address, "ipv4_mapped", None) or address)
    with contextlib.suppress(UnicodeError):
        name = host.encode("idna").decode().lower().removesuffix(".")
        # ping would take 127.1 or 0x7f000001 for an address, behind the back of a guard that takes it for a name.
        if len(name) <= 253 and NAME.fullmatch(name) and not NUMBER.fullmatch(name.rpartition(".")[2]):
            return name
    raise ValueError("not a host name or IP address. Give just the host, with no scheme, port or options")


@tool(
    effect="read",
    sends=True,  # Looking a name up tells it to whoever runs its domain.
    usage="For whether a host can be reached, and how quickly. It says nothing of ports or services.",
    evaluation="Many hosts ignore ping, so no reply does not prove that one is down. Try another before you conclude.",
)
async def ping(host: Annotated[str, AfterValidator(_host)], count: Annotated[int, Field(ge=1, le=10)] = 3) -> str:
    """Send echo requests to a host, and report the replies.

    Args:
        host: A host name or an IP address.
        count: How many requests to send.
    """
    if not (program := shutil.which("ping")):
        raise ToolError("The ping program is not installed. On Debian or Ubuntu, install iputils-ping.")
    process = await asyncio.create_subprocess_exec(
        *(program, "-n", "-c", str(count), "--", _host(host)),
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
