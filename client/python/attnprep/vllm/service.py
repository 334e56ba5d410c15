"""Finds or starts a rank's service, and waits until no other engine holds its cache."""

import logging
import os
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import IO

import attnprep
from attnprep import errors
from attnprep.local import find_binary, find_keeper

logger = logging.getLogger("vllm.attnprep")

# The engine's outputs come from PyTorch, so the service's own arenas would be wasted.
_FLAGS = ("--workspace_mib=16", "--staging_mib=16")
_POLL_SECONDS = 0.25


def connect(
    address: str, name: str, start_on: str | None, durable: bool = False
) -> attnprep.Client:
    """If none answers and `start_on` is "cpu" or a GPU's UUID, starts a service there."""
    try:
        return attnprep.Client(address, name=name)
    except errors.UnavailableError:
        if start_on is None:
            raise
    ready = start(address, start_on, durable)
    client = attnprep.Client(address, name=name)
    keeper = _keeper_pid(address) if durable else None
    logger.info(
        "Started %s. It outlives vLLM and keeps the KV cache's memory; to stop it: kill %s",
        ready,
        f"{client.server.pid} {keeper}" if keeper else client.server.pid,
    )
    return client


def start(address: str, device: str, durable: bool) -> str:
    """Starts a service that is no descendant of this process, and returns its first line.

    A durable one gets the keeper that an earlier one has left, or else a new one.
    """
    binary = find_binary()
    if binary is None:
        raise errors.UnavailableError(
            f"no service answers at {address}, and there is no attnprep program to start; install "
            "the wheel that holds it, or name it in $ATTNPREP_BINARY"
        )
    place = ["--device=cpu"] if device == "cpu" else ["--device=cuda", f"--gpu={device}"]
    command = [str(binary.absolute()), "serve", f"--address={address}", *place, *_FLAGS]
    path = address.removeprefix("unix:") + ".log"
    flags = os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
    with open(os.open(path, flags, 0o600), errors="replace") as log:
        if durable:
            keeper = f"unix:{_keeper_path(address)}"
            command.append(f"--keeper={keeper}")
            if _keeper_pid(address) is None:
                _start_orphan([str(find_keeper(binary)), keeper], log)
        # Only one service of a machine can have the usual port for metrics.
        for metrics in ([], ["--metrics_address=127.0.0.1:0"]):
            if ready := _start_orphan([*command, *metrics], log):
                return f"{ready}, with its log in {path}"
        log.seek(0)
        raise errors.UnavailableError(f"the service did not start: {log.read().strip()}")


def _start_orphan(command: Sequence[str], log: IO[str]) -> str:
    """vLLM kills all its descendants when it stops. Returns the first line, if there is one."""
    with subprocess.Popen(
        ["/bin/sh", "-c", '"$@" &', "sh", *command],
        stdout=subprocess.PIPE,
        stderr=log,
        cwd="/",
        text=True,
        start_new_session=True,
    ) as shell:
        assert shell.stdout is not None
        return shell.stdout.readline().strip()


def _keeper_path(address: str) -> str:
    return address.removeprefix("unix:") + ".keeper"


def _keeper_pid(address: str) -> int | None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
        if peer.connect_ex(_keeper_path(address)) != 0:
            return None
        return peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)  # Its first field.


def hold(
    address: str,
    cache: str,
    engine: str,
    name: str,
    wait_seconds: float = 0,
    blocks: int = 0,
    identity: Mapping[str, str] | None = None,
) -> attnprep.Directory:
    """Opens a directory, once the last process of the engine before has ended."""
    deadline, told = time.monotonic() + wait_seconds, False
    while True:
        try:
            return attnprep.Directory(
                cache, engine=engine, blocks=blocks, identity=identity, address=address, name=name
            )
        except errors.FailedPreconditionError as error:
            if time.monotonic() >= deadline:
                raise errors.FailedPreconditionError(
                    f"{error}; stop that engine, or give this one another attnprep.cache"
                ) from None
            if not told:
                logger.warning("Waiting for up to %g s: %s", wait_seconds, error)
            told = True
            time.sleep(_POLL_SECONDS)
