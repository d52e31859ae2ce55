"""Which hosts a sandbox may reach, and at which addresses."""

import contextlib
import ipaddress
import re
import socket
from collections.abc import Iterable
from typing import Any, NamedTuple

LABEL = r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?"
NAME = re.compile(rf"(?:{LABEL}\.)*{LABEL}\.?")
NUMBER = re.compile(r"\d+|0x[0-9a-f]*")
HOST_AND_PORT = re.compile(r"(?:\[(?P<address>.+)\]|(?P<name>[^:]+))(?::(?P<port>[0-9]{1,5}))?")
# IPv6 addresses that end in the IPv4 address that they lead to.
CARRY_IPV4 = [ipaddress.ip_network(each) for each in ("64:ff9b::/96", "::ffff:0:0/96")]


class Unreachable(Exception):
    """A connection is not made. The text is for the program and the model."""


def canonical_host(given: str) -> str:
    """One spelling for each host, so that a user's guard sees what will be reached."""
    host = given.strip()
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        if re.fullmatch(r"[\w.-]*", getattr(address, "scope_id", None) or "", re.ASCII):
            return str(getattr(address, "ipv4_mapped", None) or address)
    with contextlib.suppress(UnicodeError):
        name = host.encode("idna").decode().lower().removesuffix(".")
        # A resolver takes 127.1 or 0x7f000001 for an address, behind the back of a guard that takes it for a name.
        if len(name) <= 253 and NAME.fullmatch(name) and not NUMBER.fullmatch(name.rpartition(".")[2]):
            return name
    raise ValueError("not a host name or IP address. Give just the host, with no scheme, port or options")


class Destination(NamedTuple):
    """In a list, a host may begin with "*.", or be "*" for any name, and port 0 stands for any."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = 0) -> "Destination":
        if not (parts := HOST_AND_PORT.fullmatch(text)):
            return cls(canonical_host(text), default_port)  # an IPv6 address without brackets
        if parts["port"] and not 0 < int(parts["port"]) < 1 << 16:
            raise ValueError("a port is from 1 to 65535")
        return cls(canonical_host(parts["address"] or parts["name"]), int(parts["port"] or default_port))

    def covers(self, wanted: "Destination") -> bool:
        is_subdomain = self.host.startswith("*") and wanted.host.endswith(self.host[1:]) and not _is_address(wanted)
        return (is_subdomain or wanted.host == self.host) and self.port in (0, wanted.port)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}" if self.port else host


class HostList:
    """It is false when it is empty."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = [_entry(each) for each in entries]
        local = next((each for each in self._entries if each.host == "localhost"), None)
        if local and not self.has_loopback:  # Clients would not even ask the proxy, so no note could explain it.
            both = [str(local), str(local._replace(host="127.0.0.1"))]
            raise ValueError(f"network lists {local}, which cannot be reached without its address. List both: {both}.")

    def __bool__(self) -> bool:
        return bool(self._entries)

    def __str__(self) -> str:
        return ", ".join(map(str, self._entries))

    @property
    def has_loopback(self) -> bool:
        addresses = (ipaddress.ip_address(each.host) for each in self._entries if _is_address(each))
        return any(address.is_loopback for address in addresses)

    def covers(self, wanted: Destination) -> bool:
        return any(entry.covers(wanted) for entry in self._entries)

    def check(self, wanted: Destination) -> None:
        if not self.covers(wanted):
            raise Unreachable(f"{wanted} is not among the hosts that the user allows: {self}.")

    def resolve(self, wanted: Destination) -> list[tuple[int, Any]]:
        """The families and socket addresses at which it may be reached. A name that is not listed is never looked up.

        Connect to these and not to the name, which may lead elsewhere the next time.
        """
        self.check(wanted)
        try:
            found = socket.getaddrinfo(wanted.host, wanted.port, type=socket.SOCK_STREAM)
        except OSError as error:
            raise Unreachable(f"{wanted.host} could not be looked up: {error.strerror}.") from None
        if allowed := [(int(family), at) for family, *_, at in found if self._admits(str(at[0]), wanted.port)]:
            return allowed
        raise Unreachable(f"{wanted.host} leads to the private address {found[0][4][0]}, which is not listed itself.")

    def _admits(self, address: str, port: int) -> bool:
        return _is_public(ipaddress.ip_address(address)) or self.covers(Destination(canonical_host(address), port))


def _entry(text: str) -> Destination:
    if text == "*":
        return Destination("*", 0)
    try:
        if not isinstance(text, str):
            raise ValueError("it is not text")
        entry = Destination.parse(text.removeprefix("*."))
        if text.startswith("*.") and _is_address(entry):
            raise ValueError("an address has no subdomains")
    except ValueError:
        examples = "'example.com', '*.example.com' or '127.0.0.1:8000'"
        raise ValueError(f"network cannot list {text!r}. Give a host, with no scheme or path: {examples}.") from None
    return entry._replace(host=f"*.{entry.host}") if text.startswith("*.") else entry


def _is_address(destination: Destination) -> bool:
    """Its host is canonical, and so no name ends in a number."""
    return ":" in destination.host or destination.host.rpartition(".")[2].isdigit()


def _is_public(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    if isinstance(address, ipaddress.IPv6Address):
        if any(address in network for network in CARRY_IPV4):
            return _is_public(ipaddress.IPv4Address(address.packed[-4:]))
        if address.sixtofour or address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)
