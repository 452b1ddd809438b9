"""The report's drawings."""

from collections.abc import Sequence

import numpy as np

from distinfer.api.report.markup import Markup, tag
from distinfer.errors import byte_size
from distinfer.program.plan import Collective, Partition, RankPlan
from distinfer.program.rings import Rings

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 800, 200, 80, 12, 28
_MOST_BARS = 60
_MOST_STEPS, _MOST_RANKS = 8, 16


def throughput(progress: Sequence[tuple[float, int]]) -> Markup:
    """From seconds, each with the rows done by then."""
    times, rows = np.array([(0, 0), *progress], float).T
    edges = np.linspace(0, max(times[-1], 1e-3), min(_MOST_BARS, max(1, len(progress) // 2)) + 1)
    rates = np.diff(np.interp(edges, times, np.maximum.accumulate(rows))) / np.diff(edges)
    top, tall, wide = max(rates.max(), 1e-9), _HEIGHT - _TOP - _BOTTOM, (_WIDTH - _LEFT) / len(rates)
    parts = []
    for share in (0, 0.5, 1):
        y = _TOP + tall * (1 - share)
        parts.append(tag("line", x1=_LEFT, x2=_WIDTH, y1=y, y2=y))
        parts.append(tag("text", f"{top * share:,.{int(top < 20)}f}", x=_LEFT - 8, y=y + 4, text_anchor="end"))
        anchor, x = ("start", "middle", "end")[int(2 * share)], _LEFT + (_WIDTH - _LEFT) * share
        parts.append(tag("text", f"{edges[-1] * share:,.1f} s", x=x, y=_HEIGHT - 8, text_anchor=anchor))
    for number, rate in enumerate(rates):
        sizes = {
            "x": _LEFT + number * wide,
            "y": _TOP + tall * (1 - rate / top),
            "width": wide - 1,
            "height": tall * rate / top,
        }
        parts.append(tag("rect", tag("title", f"{rate:,.0f} rows/s"), **{k: f"{v:.1f}" for k, v in sizes.items()}))
    return tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label="rows a second over time")


def bar(share: float) -> Markup:
    return tag("span", tag("span", tag("i", style=f"width:{share:.1%}"), class_="bar"), f"{share:.0%}", class_="share")


def plan(ranks: Sequence[RankPlan], rings: Rings) -> Markup:
    """A row of boxes for each rank."""

    def box(step: Partition | Collective) -> Markup:
        if isinstance(step, Collective):
            return tag("div", tag("b", step.kind.replace("_", "-")), step.described(rings), class_="box link")
        commonest = ", ".join(f"{count} {name}" for name, count in list(step.operators.items())[:4])
        size = f"{sum(step.operators.values()):,} nodes, {byte_size(step.weight_bytes)}"
        title = tag("b", f"{step.backend}, {step.precision}")
        return tag("div", title, size, tag("small", commonest), class_=f"box {'gpu' if step.on_gpu else 'cpu'}")

    rows = []
    for number, rank in enumerate(ranks[:_MOST_RANKS]):
        boxes = [box(step) for step in rank.steps]
        if len(boxes) > _MOST_STEPS:
            boxes[_MOST_STEPS - 3 : -2] = [tag("div", f"{len(boxes) - _MOST_STEPS + 1} more", class_="box link")]
        rows.append(tag("div", tag("span", f"rank {number}"), *boxes, class_="rank"))
    return tag("div", *rows, *[tag("p", f"and {len(ranks) - _MOST_RANKS} more ranks")] * (len(ranks) > _MOST_RANKS))
