"""Turns the sides' times into rows of the table and of the JSON."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

Row = dict[str, Any]

BASELINE = "torch.compile"
HEADING = (
    f"{'':36}{'tokens':>7}{'behind':>11}{'attnprep':>10}{'SGLang':>10}{'vLLM':>10}"
    f"{'TokenSpeed':>11}{BASELINE:>15}  speedup"
)


def best(replies: Sequence[Mapping[str, Any]], neighbour: str) -> Mapping[str, Any]:
    """Returns the fastest of a side's variants behind a neighbour, or the first if all failed."""
    timed = [
        {**reply, "microseconds": reply["microseconds"][neighbour]}
        for reply in replies
        if "error" not in reply
    ]
    return min(timed, key=lambda reply: reply["microseconds"]) if timed else replies[0]


def summarize(sides: Mapping[str, Mapping[str, Any]], rivals: Mapping[str, str]) -> Row:
    """`rivals` names, for each peer, the side of attnprep that does the same work as it."""
    times = {name: side["microseconds"] for name, side in sides.items() if "microseconds" in side}
    peers = [peer for peer, rival in rivals.items() if peer in times and rival in times]
    if not peers:
        if BASELINE in times and "attnprep" in times:
            return {"speedup_over_baseline": times[BASELINE] / times["attnprep"]}
        return {}
    peer = min(peers, key=times.__getitem__)
    return {
        "fastest_peer": peer,
        "peer_microseconds": times[peer],
        "attnprep_microseconds": times[rivals[peer]],
        "speedup": times[peer] / times[rivals[peer]],
    }


def geometric_means(rows: Sequence[Row]) -> dict[str, float]:
    """By neighbour. Layers and steps are left out, since their operations are already in them."""
    speedups: dict[str, list[float]] = {}
    for row in rows:
        if row["single_operation"] and row.get("in_mean", True) and "speedup" in row:
            speedups.setdefault(row["neighbour"], []).append(row["speedup"])
    return {name: statistics.geometric_mean(each) for name, each in speedups.items()}


def line(row: Row) -> str:
    def cell(name: str) -> str:
        side = row["sides"].get(name)
        if side is None:
            return "-"
        return "failed" if "error" in side else f"{side['microseconds']:.2f}"

    ours = f"{row['attnprep_microseconds']:.2f}" if "speedup" in row else cell("attnprep")
    speedup = f"{row['speedup']:.2f}" if "speedup" in row else "-"
    if "speedup_over_baseline" in row:
        speedup = f"({row['speedup_over_baseline']:.2f})"
    share = f"  {row['bandwidth_share']:.0%} of read bandwidth" if "bandwidth_share" in row else ""
    return (
        f"{row['case']:36}{row['tokens']:7}{row['neighbour']:>11}{ours:>10}{cell('SGLang'):>10}"
        f"{cell('vLLM'):>10}{cell('TokenSpeed'):>11}{cell(BASELINE):>15}{speedup:>9}{share}"
    )
