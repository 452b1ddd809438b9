"""The report's sections."""

from collections.abc import Iterator, Sequence

from distinfer.api.report import pictures
from distinfer.api.report.markup import Markup, table, tag
from distinfer.api.summary import Summary
from distinfer.api.usage import shares
from distinfer.fleet.order import Prepared
from distinfer.runtime.tally import Tally

_MOST_REPLICAS = 32
_STYLE = """
:root { color-scheme: light dark; --ink: #2563eb; --line: #8884; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 56rem; margin: 2rem auto; padding: 0 1rem; }
h1, td, p { overflow-wrap: anywhere; } h1 { font-size: 1.5rem; } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem; }
.wide { overflow-x: auto; } table { border-collapse: collapse; width: 100%; }
td, th { text-align: left; vertical-align: top; padding: .3rem 1rem .3rem 0; border-bottom: 1px solid var(--line); }
td:first-child { min-width: 5rem; overflow-wrap: break-word; }
.stopped { border-left: 4px solid #dc2626; padding-left: .8rem; }
svg text { font-size: 12px; fill: currentColor; } svg line { stroke: var(--line); } svg rect { fill: var(--ink); }
.share { display: flex; align-items: center; gap: .4rem; white-space: nowrap; font-variant-numeric: tabular-nums; }
.bar { width: 3.5rem; height: .6rem; background: var(--line); }
.bar i { display: block; height: 100%; background: var(--ink); }
.rank { display: flex; flex-wrap: wrap; align-items: center; gap: .5rem 1.5rem; margin: .8rem 0; }
.box { position: relative; max-width: 15rem; padding: .4rem .6rem; border: 2px solid; border-radius: 6px; }
.box { font-size: 13px; overflow-wrap: anywhere; } .box b, .box small { display: block; }
.box::before { content: "\\2192"; position: absolute; left: -1.25rem; top: calc(50% - .75em); }
.gpu { border-color: #16a34a; } .cpu { border-color: var(--ink); } .link { border: 2px dashed var(--line); }
"""


def page(
    summary: Summary,
    model: str,
    prepared: Prepared,
    tally: Tally,
    progress: Sequence[tuple[float, int]],
    error: str | None,
) -> bytes:
    """`error` is why the run stopped early, if it did."""
    title = f"distinfer: {summary.output}"
    policy = {"http_equiv": "Content-Security-Policy", "content": "default-src 'none'; style-src 'unsafe-inline'"}
    metas = [{"charset": "utf-8"}, policy, {"name": "viewport", "content": "width=device-width"}]
    head = [Markup(tag("meta", **meta).removesuffix("</meta>")) for meta in metas]
    body = [
        tag("h1", title),
        *([tag("p", f"Stopped early: {error}", class_="stopped")] if error else []),
        table((), _facts(summary, model)),
        tag("h2", "Rows a second"),
        pictures.throughput(progress),
        *_use(summary, tally),
        tag("h2", "Plan"),
        pictures.plan([report.plan for report in prepared.loaded], prepared.draft.plan.rings),
        *_check(summary),
        *_failures(summary, tally),
    ]
    document = tag(
        "html", tag("head", *head, tag("title", title), tag("style", Markup(_STYLE))), tag("body", *body), lang="en"
    )
    return f"<!doctype html>\n{document}\n".encode(errors="backslashreplace")


def _facts(summary: Summary, model: str) -> Iterator[tuple[str, str]]:
    starting = summary.seconds - summary.scoring_seconds
    yield "model", model
    times = f"{summary.seconds:,.1f} s, {starting:,.1f} s of it starting"
    yield "scored", f"{summary.scored_rows:,} of {summary.rows:,} rows in {times}"
    yield "ran", f"{summary.precision} with {' and '.join(summary.backends)} on the {str(summary.device).upper()}"
    yield "replicas", f"{summary.replicas:,}, with {summary.ranks:,} ranks in all and {summary.restarts:,} restarts"
    yield from (("note", note) for note in summary.notes)


def _use(summary: Summary, tally: Tally) -> Iterator[Markup]:
    yield tag("h2", "Use of each step and rank")
    yield tag("p", "The share of a replica's time for which each was busy. Steps overlap.")
    by_replica = {name: shares([seconds]) for name, seconds in list(tally.seconds.items())[:_MOST_REPLICAS]}
    rows = ({"all": summary.busy} if len(tally.seconds) > 1 else {}) | by_replica
    yield table(
        ["replica", *summary.busy],
        ([name, *(pictures.bar(own.get(k, 0)) for k in summary.busy)] for name, own in rows.items()),
    )
    yield from [tag("p", f"{summary.advice[0].upper()}{summary.advice[1:]}.")] if summary.advice else []


def _check(summary: Summary) -> Iterator[Markup]:
    assert summary.check is not None
    check = summary.check
    spots = f" {check.spot_checks:,} more while it ran had at worst {check.worst_spot_error:.2g}." * bool(
        check.spot_checks
    )
    rescored = f" The plain model scored {summary.rescored_rows:,} rows instead." * bool(summary.rescored_rows)
    yield tag("h2", "Precision check")
    yield tag(
        "p", f"{check.rows} rows were compared with the plain fp32 model, and allow {check.batching}.{spots}{rescored}"
    )
    rows = ((own.fetch, f"{own.error:.2g}", f"{own.tolerance:g}", own.changed_labels) for own in check.fetches)
    yield table(("fetch", "worst error", "tolerance", "changed labels"), rows)
    tried = (
        (
            c.variant,
            c.outcome,
            "" if c.error is None else f"{c.error:.2g}",
            f"{c.rows_per_second:,.0f}" if c.rows_per_second else "",
        )
        for c in summary.candidates
    )
    yield from [tag("p"), table(("candidate", "outcome", "error", "rows/s"), tried)] * (len(summary.candidates) > 1)


def _failures(summary: Summary, tally: Tally) -> Iterator[Markup]:
    yield tag("h2", "Failed rows")
    rows = sorted(tally.reasons.values(), reverse=True)
    if (earlier := summary.failed_rows - sum(count for count, _ in rows)) > 0:
        rows.append((earlier, "from earlier runs; 'distinfer status' shows their reasons"))
    yield (
        table(("rows", "reason, in one row's words"), ((f"{n:,}", why) for n, why in rows))
        if rows
        else tag("p", "None.")
    )
