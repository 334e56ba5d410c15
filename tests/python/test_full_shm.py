"""Shared memory that cannot be backed fails the call that touches it, and nothing else."""

import os
import subprocess
from pathlib import Path

import grpc
import pytest
from helpers import metric

import attnprep
from attnprep import _rpc
from attnprep.v1 import service_pb2, tensor_pb2

OWN_MOUNTS = ["unshare", "--mount", "--map-root-user"]


@pytest.mark.parametrize("cause", ["full", "shortened"])
def test_the_service_and_its_metrics_go_on(tmp_path: Path, cause: str) -> None:
    binary = os.environ["ATTNPREP_BINARY"]
    if cause == "full":
        if subprocess.run([*OWN_MOUNTS, "true"], capture_output=True).returncode != 0:
            pytest.skip("needs a mount namespace")
        small = 'mount -t tmpfs -o size=4m none /dev/shm && exec "$@"'
        script = f"#!/bin/sh\nexec {' '.join(OWN_MOUNTS)} sh -c '{small}' sh '{binary}' \"$@\"\n"
        (binary := tmp_path / "attnprep").write_text(script)
        binary.chmod(0o700)
    with attnprep.LocalService(binary, device="cpu", workspace_mib=4) as service:
        stubs = _rpc.open_channel(grpc, service.address)
        stream = stubs[service_pb2.ConnectRequest](service_pb2.ConnectRequest())
        own = {"connection": next(stream).connection}
        small_one, large = (
            stubs.call(service_pb2.AllocateRegionRequest(bytes=size, **own)).region
            for size in (4096, 8 << 20)
        )

        def write(region):
            tensor = {"region": region.id, "dtype": tensor_pb2.DATA_TYPE_UINT8}
            tensor["shape"], data = [region.bytes], b"x" * region.bytes
            stubs.call(service_pb2.WriteTensorRequest(tensor=tensor, data=data, **own))

        if cause == "shortened":
            os.truncate(f"/dev/shm{large.handle.shm_name}", 0)
        with pytest.raises(attnprep.DataLossError):
            write(large)
        write(small_one)
        assert metric(service, "attnprep_regions") == 2
        stubs.channel.close()
