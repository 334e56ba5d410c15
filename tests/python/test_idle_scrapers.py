"""Connections to /metrics that send nothing do not keep a scrape out."""

import contextlib
import socket
import urllib.parse
import urllib.request

import attnprep


def test_idle_connections_are_dropped() -> None:
    with attnprep.LocalService(device="cpu") as service, contextlib.ExitStack() as stack:
        where = urllib.parse.urlsplit(service.metrics_url)
        address = (where.hostname, where.port)
        idle = [stack.enter_context(socket.create_connection(address, 20)) for _ in range(12)]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(service.metrics_url, timeout=20) as page:
            assert b"attnprep_ready 1" in page.read()
        while idle[0].recv(4096):  # Until the service closes it.
            pass
