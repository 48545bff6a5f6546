"""Where a server listens."""

import socket
from contextlib import ExitStack
from ipaddress import ip_address
from typing import NamedTuple

from deformkit.core.errors import InputError


class Address(NamedTuple):
    host: str
    http: int
    grpc: int
    metrics: int


def choose_address(host: str, http: int, grpc: int | None, metrics: int | None) -> Address:
    """Check that the ports are free. Port 0 is any free one. The last two default to those after HTTP's."""
    wanted = {"http": http, "grpc": grpc, "metrics": metrics}
    ports = []
    try:
        host = socket.gethostbyname(host)
    except (OSError, UnicodeError):
        raise InputError(f"--host must be an IPv4 address or a name that has one, but is {host!r}") from None
    with ExitStack() as held:
        for offset, (service, port) in enumerate(wanted.items()):
            port = (http and http + offset) if port is None else port
            if not 0 <= port <= 65535:
                raise InputError(f"--{service}-port must be between 0 and 65535, but is {port}")
            listener = held.enter_context(socket.socket())
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as the server does
            try:
                listener.bind((host, port))
                listener.listen()
            except OSError as error:
                raise InputError(
                    f"Can't listen on port {port} of {host}: {error.strerror}. Choose another --{service}-port"
                    + ("" if ip_address(host).is_loopback else " or --host")
                ) from None
            ports.append(listener.getsockname()[1])
    return Address(host, *ports)
