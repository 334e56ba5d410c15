"""Times attnprep beside the kernels of the engines that are installed, in microseconds."""

import argparse
import importlib.metadata
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch

from bench.peers import inputs, neighbours, report, warming, workers
from bench.peers.cases import CASES


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.peers", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], help="cases that contain one of these, in this order"
    )
    parser.add_argument("--skip", nargs="+", default=[], help="but none that contains one of these")
    parser.add_argument("--tokens", nargs="+", type=int, help="only these sizes, in this order")
    parser.add_argument("--json", type=Path, help="where to write all figures")
    parser.add_argument(
        "--warm", action="store_true", help="first compile the peers' kernels on all cores"
    )
    options = parser.parse_args()
    if not Path(os.environ.get("ATTNPREP_LIBRARY", "")).is_file():
        parser.error("$ATTNPREP_LIBRARY must be the path of libattnprep.so")
    chosen = dict.fromkeys(name for part in options.only for name in CASES if part in name)
    options.cases = [name for name in chosen if not any(part in name for part in options.skip)]
    if not options.cases:
        parser.error(f"--only matches none of {', '.join(CASES)}")
    return options


def main() -> int:
    """Fails if attnprep did, but not if a peer or the baseline did."""
    options = _parse()
    versions = {peer: _version(package) for peer, (_, package) in workers.PEERS.items()}
    peers = [peer for peer, version in versions.items() if version]
    versions.update(PyTorch=torch.__version__, Triton=_version("triton"), CUDA=torch.version.cuda)
    versions["CuTe DSL"] = _version("nvidia-cutlass-dsl")
    wanted = [(name, tokens) for name in options.cases for tokens in CASES[name].tokens]
    if options.tokens:
        wanted = [row for tokens in options.tokens for row in wanted if row[1] == tokens]

    others = [report.BASELINE, *peers]
    team = workers.team([workers.PLAIN, workers.ROTATING, *others])
    output: dict[str, Any] = team[0].ask("card")
    if "error" in output:
        sys.exit(f"cannot run attnprep on a GPU: {output['error']}")
    print(output["card"], *(f"{k} {v or 'not installed'}" for k, v in versions.items()), sep=", ")
    if options.warm:
        start = time.monotonic()
        warming.warm([worker for worker in team if worker.name in others], wanted)
        print(f"Compiled in {time.monotonic() - start:.0f} s")

    rows: list[report.Row] = []
    failed = []
    print(report.HEADING, flush=True)
    for name, tokens in wanted:
        case, replies = CASES[name], workers.compare(team, name, tokens)
        for side, reply in ((s, r) for s in replies for r in replies[s] if "error" in r):
            failed.append({"side": side, "case": name, "tokens": tokens, **reply})
            print(f"{side} failed {name} at {tokens}: {reply}", flush=True)
        rotating = [p for p in peers if case.has_indexer and workers.PEERS[p][0].hadamard]
        rivals = {p: workers.ROTATING if p in rotating else workers.PLAIN for p in peers}
        for neighbour in [neighbours.NONE] if tokens > inputs.MAX_DECODE else neighbours.NEIGHBOURS:
            sides = {side: report.best(each, neighbour) for side, each in replies.items()}
            row = {"case": name, "tokens": tokens, "neighbour": neighbour, "sides": sides}
            row.update(single_operation=case.is_single, in_mean=case.in_mean)
            if case.bytes_read and (ours := sides[workers.PLAIN].get("microseconds")):
                rate = tokens * case.bytes_read / ours
                row["bandwidth_share"] = rate / output["read_bytes_per_microsecond"]
            rows.append(row | report.summarize(sides, rivals))
            print(report.line(rows[-1]), flush=True)
        output.update(versions=versions, geometric_means=report.geometric_means(rows), rows=rows)
        output["failures"] = failed
        if options.json:
            options.json.write_text(json.dumps(output, indent=1) + "\n")
    for worker in team:
        worker.kill()

    for neighbour, mean in report.geometric_means(rows).items():
        print(f"Geometric mean of the operations' speedups behind {neighbour}: {mean:.2f}")
    print(f"{len(failed)} failures")
    return any(failure["side"] not in others for failure in failed)


if __name__ == "__main__":
    sys.exit(main())
