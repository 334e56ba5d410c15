"""Times what keeps sequences through a restart: a snapshot, or the keeper. Never run it under MPS.

python bench/restarts.py snapshot --sequences 25600 --layers 1
python bench/restarts.py kill --sequences 10000 --budget-gib 40
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import attnprep
from attnprep import local

_BATCH = 256


@contextlib.contextmanager
def _running(*command: object) -> Iterator[subprocess.Popen[bytes]]:
    words = [*map(str, command), "--until_stdin_closes"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if process.stdout is None or not process.stdout.readline():
            raise SystemExit(f"{words[0]} did not start")
        yield process


def _fill(address: str, given: argparse.Namespace) -> None:
    """The steps run no layers, since no time here depends on the rows' bytes."""
    with attnprep.Client(address) as client, attnprep.Sequences("kv", address) as sequences:
        cache = client.create_cache(
            "kv",
            preset=given.preset,
            managed=True,
            layer_count=given.layers,
            budget_bytes=int(given.budget_gib * 2**30),
            max_sequences=given.sequences,
            max_context=4096,
            expected_context=given.tokens,
            max_step_tokens=_BATCH * given.tokens,
        )
        for name in cache.proto.tensors:
            if name.startswith("layers."):
                cache.tensor(name).fill_(1)
        runner = attnprep.ModelRunner(cache, in_process=True)
        for first in range(0, given.sequences, _BATCH):
            keys = map(str, range(first, min(first + _BATCH, given.sequences)))
            step = sequences.append({sequences.create(key).id: given.tokens for key in keys})
            runner.begin(step)
            runner.end(own_kernels=True)
            sequences.commit(step)
        size = cache.info.bytes / 2**30
        print(f"{client.server.device.name}: {given.sequences} sequences in {size:.1f} GiB")


def _snapshot(serve: list[object], address: str, given: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        with _running(*serve, f"--snapshot_dir={folder}") as service:
            _fill(address, given)
            os.sync()
            start = time.monotonic()
            service.terminate()
            if service.wait() != 0:
                raise SystemExit("the snapshot failed")
            saving = time.monotonic() - start
        size = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
        piece = os.urandom(1 << 20)
        start = time.monotonic()
        with Path(folder, "plain").open("wb", buffering=0) as plain:
            for _ in range(0, size, len(piece)):
                plain.write(piece)
            os.fsync(plain.fileno())
        disk = time.monotonic() - start
    print(f"Saved {size / 1e6:.0f} MB in {saving:.2f} s. One file of that size took {disk:.2f} s.")


def _kill(serve: list[object], address: str, given: argparse.Namespace) -> None:
    keeper, times = f"{address}.keeper", []
    with contextlib.ExitStack() as stack:
        stack.enter_context(_running(local.find_keeper(Path(str(serve[0]))), keeper))
        service = stack.enter_context(_running(*serve, f"--keeper={keeper}"))
        _fill(address, given)
        for _ in range(given.kills):
            start = time.monotonic()
            service.kill()
            service.wait()
            service = stack.enter_context(_running(*serve, f"--keeper={keeper}"))
            with attnprep.Sequences("kv", address) as sequences:
                sequences.get("0")
                times.append(time.monotonic() - start)
                if [s.length for s in sequences.all()] != [given.tokens] * given.sequences:
                    raise SystemExit("committed tokens were lost")
    median, most = statistics.median(times), max(times)
    print(f"From kill -9 to a reply about a sequence: median {median:.2f} s, at most {most:.2f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["snapshot", "kill"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--preset", default="deepseek-v4-flash")
    parser.add_argument("--layers", type=int, default=0, help="0 for all")
    parser.add_argument("--budget-gib", type=float, default=0, help="0 for what they need")
    parser.add_argument("--sequences", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=16, help="of each sequence")
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--folder", default=".", help="where the snapshot goes")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        address = f"unix:{folder}/socket"
        serve: list[object] = [local.find_binary(), "serve", f"--address={address}", "--quiet"]
        serve += [f"--device={given.device}", "--metrics_address=", "--workspace_mib=1024"]
        (_snapshot if given.what == "snapshot" else _kill)(serve, address, given)


if __name__ == "__main__":
    main()
