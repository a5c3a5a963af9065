"""The network interface over which gloo connects a run's processes."""

import os
import socket
import sys
from ipaddress import ip_address

import psutil

from fl_common.errors import UserError

VARIABLE = "GLOO_SOCKET_IFNAME"
VIRTUAL = ("docker", "br-", "veth", "virbr", "cni", "flannel")


def choose_interface(num_nodes: int, master: str) -> None:
    """gloo listens where the host's name leads. On Debian and Ubuntu that is loopback, which no other node reaches."""
    if VARIABLE in os.environ:
        return
    if num_nodes == 1 or master in ("localhost", "127.0.0.1", "::1"):
        if sys.platform == "linux":
            os.environ[VARIABLE] = "lo"
    elif _outside_address(socket.gethostname()) is None:
        os.environ[VARIABLE] = _interface_towards(master)


def _outside_address(host: str) -> str | None:
    try:
        address = socket.getaddrinfo(host, None)[0][4][0]
    except OSError:
        return None
    return None if ip_address(address).is_loopback else str(address)


def _interface_towards(master: str) -> str:
    interfaces = {
        address.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET and not ip_address(address.address).is_loopback
    }
    if (address := _outside_address(master)) and (name := interfaces.get(_source_address(address))):
        return name
    # On the first node, the master's name leads to loopback too.
    names = sorted({name for name in interfaces.values() if not name.startswith(VIRTUAL)})
    if len(names) != 1:
        raise UserError(
            f"The name {socket.gethostname()} leads to no address that other nodes can reach. Set {VARIABLE} to this "
            f"node's interface on the cluster's network ({' or '.join(names) or 'see `ip address`'})."
        )
    return names[0]


def _source_address(destination: str) -> str:
    """A datagram socket picks its route on `connect`, and sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        return "" if route.connect_ex((destination, 9)) else str(route.getsockname()[0])
