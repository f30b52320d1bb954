"""Which network interface gloo should use.

Left alone, gloo offers its peers the address of the host's name, which Debian and Ubuntu map to 127.0.1.1.
"""

import ipaddress
import socket
from collections.abc import Sequence
from contextlib import suppress

import psutil


def _is_routable(address: str) -> bool:
    parsed = ipaddress.ip_address(address.partition("%")[0])
    return not (parsed.is_loopback or parsed.is_link_local)


def _interfaces() -> dict[str, str]:
    return {entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries}


def address_towards(host: str) -> str | None:
    """This machine's address on the route to `host`. None if that is the loopback, or if there is no route."""
    with suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # chooses the route, and sends nothing
                own = probe.getsockname()[0]
                return None if ipaddress.ip_address(own).is_loopback else own
    return None


def _name_is_routable() -> bool:
    with suppress(OSError):
        for *_, (address, *_) in socket.getaddrinfo(socket.gethostname(), None):
            if not _is_routable(str(address)) or address in _interfaces():  # gloo takes the first that it can bind
                return _is_routable(str(address))
    return False


def gloo_interface(rank: int, addresses: Sequence[str | None]) -> str | None:
    """From each rank's address towards the master, the interface for `rank`. None where gloo's own choice serves."""
    if len(set(addresses)) == 1 or _name_is_routable():
        return None
    # The master's own node may reach the master by the loopback, so it takes the route to another node.
    return _interfaces().get(addresses[rank] or address_towards(next(filter(None, addresses))) or "")
