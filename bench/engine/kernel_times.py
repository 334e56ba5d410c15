"""The GPU time of the kernels that the plugin replaces, from a profile of each side.

No list of names is kept. A kernel is replaced if the plugin's side calls it less often than stock
does, and is attnprep's if it calls it more often, so helper kernels of PyTorch count too.
"""

from collections.abc import Callable, Mapping
from typing import Any

from bench.engine.server import Server

EXTENSION = "--worker-extension-cls=bench.engine.profiled.Extension"
STEPS = 16

Table = Mapping[str, Mapping[str, float]]  # By kernel: calls, microseconds and added, in a step.


def profile(server: Server, requests: int, decode: Callable[[], object]) -> Table:
    def call(method: str, *args: int) -> Any:
        return server.post("/collective_rpc", method=method, args=[str(arg) for arg in args])

    call("begin_step_profile", requests, STEPS)
    decode()
    (reply,) = call("read_step_profile", STEPS)["results"]
    if not reply.get("kernels"):
        raise RuntimeError(f"no profile: {reply.get('error', 'it holds no kernel')}")
    return dict(reply["kernels"])


def _beyond(table: Table, other: Table) -> Table:
    """Returns the part of each kernel's calls that the other side does not make."""
    found = {}
    for name, totals in table.items():
        share = 1 - other.get(name, {}).get("calls", 0) / totals["calls"]
        if share * totals["calls"] >= 0.5:  # Less is not part of every step.
            found[name] = {key: share * value for key, value in totals.items()}
    return found


def compare(stock: Table, ours: Table) -> dict[str, Any]:
    """Returns the sums, the kernels in them, and both whole tables."""
    parts = {"replaced": _beyond(stock, ours), "replacing": _beyond(ours, stock)}
    sums = {
        key: [sum(totals[key] for totals in part.values()) for part in parts.values()]
        for key in ("calls", "microseconds", "added")
    }
    return {"sums": sums, **parts, "stock": stock, "attnprep": ours}


def summary(compared: Mapping[str, Any]) -> str:
    def pair(key: str) -> str:
        stock, ours = compared["sums"][key]
        return f"stock {stock:.0f}, attnprep {ours:.0f} ({ours / max(stock, 1e-9):.3f})"

    return (
        f"µs a step: {pair('microseconds')}; without overlap: {pair('added')}; "
        f"launches: {pair('calls')}"
    )
