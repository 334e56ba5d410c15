"""Fetches a durable cache's descriptor, as sharing.proto describes."""

import contextlib
import os
import socket
from collections.abc import Iterator

from attnprep import errors

_TIMEOUT = 5.0


@contextlib.contextmanager
def fetch(address: str, name: str) -> Iterator[int]:
    """`address` is the service's. The descriptor is closed afterwards."""
    if not address.startswith("unix:"):
        raise errors.FailedPreconditionError(
            "a durable cache can be mapped only through the service's Unix socket"
        )
    path = address.removeprefix("unix:")
    path = (os.path.realpath(path) if os.path.islink(path) else path) + ".memory"
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
            peer.settimeout(_TIMEOUT)
            peer.connect(path)
            peer.send(f"get {name}".encode())
            reply, descriptors, _, _ = socket.recv_fds(peer, 512, 1)
    except OSError as error:
        raise errors.UnavailableError(
            f"cannot get the cache's descriptor from {path} ({error}); run `attnprep doctor` here"
        ) from None
    if not descriptors:
        kind = errors.NotFoundError if reply else errors.UnavailableError
        raise kind(f"{path} gave no descriptor for {name!r}")
    try:
        os.set_inheritable(descriptors[0], False)
        yield descriptors[0]
    finally:
        os.close(descriptors[0])
