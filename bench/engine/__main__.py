"""Compares vLLM with and without attnprep on one GPU. docs/performance.md has the method.

All servers start and compile together, and are then measured one at a time. Models lose layers if
they would not fit on the card otherwise. Options that are not known here go to vLLM.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from bench.engine.family import FAMILIES, Family, depth_that_fits, warm_up
from bench.engine.server import Server


def _in_turn(families: list[Family], *phases: Callable[[Family], object]) -> list[Family]:
    """Returns the families that did not fail. The others are reported and stopped."""
    passed = []
    for family in families:
        try:
            for phase in phases:
                phase(family)
            passed.append(family)
        except (OSError, RuntimeError) as error:
            family.record("error", str(error), f"failed: {str(error)[-1500:]}")
            family.stop()
    return passed


def _at_once(families: list[Family], work: Callable[[Server], object]) -> list[Family]:
    with ThreadPoolExecutor(2 * len(families) or 1) as pool:
        jobs = {f: [pool.submit(work, server) for server in (f.other, f.ours)] for f in families}
        return _in_turn(families, lambda family: [job.result() for job in jobs[family]])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("families", nargs="+", choices=FAMILIES)
    parser.add_argument("--folder", type=Path, help="for the results, the models and the logs")
    parser.add_argument("--depth", type=float, help="the share of each model's layers to serve")
    parser.add_argument("--rounds", type=int, default=15, help="of each number of requests")
    parser.add_argument(
        "--start-seconds", type=float, default=1200, help="a model that starts later is left out"
    )
    parser.add_argument(
        "--first-token",
        action="store_true",
        help="also time a long prompt, cold and after a restart",
    )
    args, extra = parser.parse_known_args()
    names, start = list(dict.fromkeys(args.families)), time.monotonic()
    depth = args.depth or depth_that_fits(names, torch.cuda.get_device_properties(0).total_memory)
    if not 0.1 <= depth <= 1:
        parser.error(
            f"a depth of {depth:.2f} is not from 0.1 to 1; name fewer models, or set --depth"
        )
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    with contextlib.ExitStack() as stack:
        folder = args.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        families = [Family(name, depth, folder, extra, stack) for name in names]
        families = _at_once(families, lambda server: warm_up(server, args.start_seconds))
        print(f"Started in {time.monotonic() - start:.0f} s", flush=True)
        families = _in_turn(families, lambda family: family.compare_decoding(args.rounds))
        families = _in_turn(families, Family.time_directory, Family.compare_kernels)
        if args.first_token:
            families = _in_turn(_in_turn(families, Family.prefill_cold), Family.restart)
            families = _at_once(families, lambda server: server.ready(args.start_seconds))
            families = _in_turn(families, Family.prefill_warm)
    return len(families) < len(names)


if __name__ == "__main__":
    sys.exit(main())
