"""Draws the comparison's JSON as an SVG chart: a bar for each speedup over the fastest peer."""

import argparse
import json
import math
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

_LEFT, _PLOT, _RIGHT, _TOP = 260, 480, 200, 92
_BAR, _GAP = 11, 9
_DRAWN = ("small", "none")
_COLORS = {
    1: "#9ecae1",
    32: "#4292c6",
    256: "#08519c",
    1024: "#fdbe85",
    8192: "#e6883c",
    131072: "#a63603",
}


def _text(x: float, y: float, text: str, anchor: str = "start", size: int = 12) -> str:
    return (
        f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" font-size="{size}">{escape(text)}</text>'
    )


def _box(x: float, y: float, width: float, height: float, color: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{color}"/>'


def draw(run: dict[str, Any]) -> str:
    """The axis is logarithmic, and bars start at 1: those that point left are losses."""
    rows = [row for row in run["rows"] if "speedup" in row and row["neighbour"] in _DRAWN]
    if not rows:
        raise ValueError("no peer ran")
    powers = [math.log2(row["speedup"]) for row in rows]
    low, high = math.floor(min(0, *powers)), math.ceil(max(1, *powers))

    def x_of(power: float) -> float:
        return _LEFT + _PLOT * (power - low) / (high - low)

    bars, y, case = [], _TOP, None
    for row, power in zip(rows, powers, strict=True):
        if row["case"] != case:
            case, y = row["case"], y + _GAP
            bars.append(_text(_LEFT - 8, y + _BAR - 2, case, "end"))
        start, end = x_of(min(power, 0)), x_of(max(power, 0))
        label = (
            f"{row['speedup']:.2f}: {row['attnprep_microseconds']:.1f} µs, "
            f"{row['fastest_peer']} {row['peer_microseconds']:.1f}"
        )
        bars.append(_box(start, y, end - start, _BAR - 1, _COLORS[row["tokens"]]))
        bars.append(_text(end + 5, y + _BAR - 2, label, size=10))
        y += _BAR

    title = f"Speedup over the fastest peer on an {run['card']}; decode behind a small product"
    versions = ", ".join(f"{name} {value}" for name, value in run["versions"].items() if value)
    frame = [_text(12, 22, title, size=15), _text(12, 41, versions), _text(12, 64, "Tokens:")]
    for i, (tokens, color) in enumerate(_COLORS.items()):
        frame += [_box(70 + 70 * i, 54, 11, 11, color), _text(85 + 70 * i, 64, f"{tokens:,}")]
    for power in range(low, high + 1):
        frame.append(_box(x_of(power), _TOP, 1, y - _TOP + _GAP, "#ddd" if power else "#444"))
        frame.append(_text(x_of(power), _TOP - 5, f"{2**power:g}", "middle"))
    width, height = _LEFT + _PLOT + _RIGHT, y + 2 * _GAP
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        f'width="{width}" font-family="sans-serif">'
    )
    return "\n".join([head, _box(0, 0, width, height, "white"), *frame, *bars, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="from python -m bench.peers --json")
    parser.add_argument("svg", type=Path)
    options = parser.parse_args()
    try:
        options.svg.write_text(draw(json.loads(options.json.read_bytes())), encoding="utf-8")
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"cannot draw {options.json}: {error!r}")


if __name__ == "__main__":
    main()
