"""The results of commands, as text for people."""

from __future__ import annotations

from dataclasses import astuple
from typing import TYPE_CHECKING

from distinfer.cli.sample import Trial, printable, rows_shown
from distinfer.errors import byte_size
from distinfer.program.plan import Collective, Range, RankPlan
from distinfer.program.rings import Rings, format_rings
from distinfer.program.schedule import schedule

if TYPE_CHECKING:
    from distinfer.api.detach import Detached
    from distinfer.api.doctor import Diagnosis, NodeReport
    from distinfer.api.plan import JobPlan
    from distinfer.api.profile import Profile
    from distinfer.api.status import Status
    from distinfer.api.summary import Summary
    from distinfer.runtime.batching import BatchRules

_MOST_LINES = 10


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _table(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<11}{printable(text)}" for label, text in rows)


def trial(result: Trial) -> str:
    return f"{rows_shown(result.sample)}\n\n{summary(result, is_trial=True)}".lstrip()


def summary(result: Summary, is_trial: bool = False) -> str:
    output = "left alone" if is_trial else f"{_count(result.rows, 'row')} in {result.output}"
    rows = [("scored", _scored(result)), ("output", output)]
    if result.failed_rows:
        example = f", for example: {result.first_failure}" if result.first_failure else ""
        rows.append(("failed", f"{_count(result.failed_rows, 'row')}, with the reason in '_error'{example}"))
    if result.truncated_rows:
        rows.append(("truncated", _count(result.truncated_rows, "text")))
    if check := result.check:
        restarts = f", {_count(result.restarts, 'restart')}" if result.restarts else ""
        ranks = f" of {result.ranks // result.replicas} ranks" if result.ranks > result.replicas else ""
        where = f"{_count(result.replicas, 'replica')}{ranks} on the {str(result.device).upper()}{restarts}"
        rows.append(("ran", f"{result.precision} with {' and '.join(result.backends)}, {where}, {check.batching}"))
        rows.append(("check", f"{_count(check.rows, 'row')} against the plain fp32 model, each alone and unpadded"))
        for fetch in check.fetches:
            labels = f", {_count(fetch.changed_labels, 'changed label')}" if fetch.changed_labels else ""
            rows.append(("", f"{fetch.fetch}: error {fetch.error:.2g}, tolerance {fetch.tolerance:g}{labels}"))
        if check.spot_checks:
            worst = f"the worst error was {check.worst_spot_error:.2g}"
            rows.append(("", f"{_count(check.spot_checks, 'more row')} while the job ran; {worst}"))
    if result.rescored_rows:
        rows.append(("rescored", f"{_count(result.rescored_rows, 'row')} with the plain fp32 model"))
    judged = [candidate for candidate in result.candidates if not candidate.outcome.startswith("not tried")]
    for number, candidate in enumerate(judged if len(judged) > 1 else ()):
        figures = [f"{candidate.rows_per_second:,.0f} rows/s"] if candidate.rows_per_second else []
        figures += [] if candidate.error is None else [f"error {candidate.error:.2g}"]
        rows.append(("" if number else "choice", f"{candidate.variant}: {', '.join([candidate.outcome, *figures])}"))
    if result.busy and not is_trial:
        rows.append(("busy", ", ".join(f"{name} {share:.0%}" for name, share in result.busy.items())))
        rows += [(label, text) for label, text in (("advice", result.advice), ("report", result.report)) if text]
    return _table(rows)


def profile(result: Profile) -> str:
    rows = [("timed", f"{_count(result.rows, 'row')}, one step after another, in {result.variant}")]
    rows += _times("steps", result.steps) + _times("partitions", result.partitions)
    for partition, times in result.operators.items():
        rows += [("operators", f"of {partition}, on one batch"), *_times("", times)]
    rows += [("trace", result.trace)] if result.trace else []
    return _table([*rows, *(("note", note) for note in result.notes)])


def _times(label: str, seconds: dict[str, float]) -> list[tuple[str, str]]:
    total = sum(seconds.values()) or 1.0
    lines = [f"{own * 1000:>9,.2f} ms {own / total:>4.0%}  {name}" for name, own in seconds.items()]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 1 :] = [f"... {len(lines) - _MOST_LINES + 1} more; --json has them all"]
    return [("" if number else label, line) for number, line in enumerate(lines)]


def _estimate(result: JobPlan) -> str:
    seconds, memory, size = astuple(result.estimate)
    amount, unit = (
        (seconds / 3600, "h") if seconds > 5400 else (seconds / 60, "min") if seconds > 90 else (seconds, "s")
    )
    duration = f"{float(f'{amount:.2g}'):g} {unit}"
    return (
        f"roughly {duration}, {byte_size(memory)} of memory a replica, {byte_size(size)} of output before compression"
    )


def _scored(result: Summary) -> str:
    if not result.scored_rows:
        return "nothing was left to score"
    rate = result.scored_rows / result.scoring_seconds
    return f"{_count(result.scored_rows, 'row')} in {result.seconds:.1f} s ({rate:,.0f} rows/s once running)"


def plan(result: JobPlan) -> str:
    analysed, largest = result.plan, _count(result.largest_shard_rows, "row")
    replicas = f"{result.replicas:,} of {_count(len(analysed.ranks), 'rank')}"
    flow = f", {result.micro_batches} in flight" if result.micro_batches else ""
    rows = [
        ("input", f"{_count(result.rows, 'row')} in {_count(result.files, 'file')}, {result.rows_to_score:,} to score"),
        ("shards", f"{result.shards:,} of up to {largest}, {result.shards_to_score:,} to score"),
        ("replicas", f"{replicas}, {result.placement}; {result.device}, {result.precision}"),
        ("batches", f"{_batches(result.batching)}{flow}; {result.window_rows:,} rows to a window"),
        ("estimate", _estimate(result)),
        ("passes", ", ".join(f"{report.name} ({report.changes})" for report in analysed.passes if report.changes)),
    ]
    for number, profile in enumerate(analysed.profiles):
        shapes = ", ".join(f"{name} {_range(known.shape)}" for name, known in profile.items())
        rows.append(("" if number else "shapes", shapes))
    for number, rank in enumerate(analysed.ranks):
        weights, activations = byte_size(rank.weight_bytes), byte_size(rank.activation_bytes or 0)
        partitions = _count(len(rank.partitions), "partition")
        rows.append((f"rank {number}", f"{weights} of weights and about {activations} of activations, in {partitions}"))
        lines = _instructions(rank, result.fetched, analysed.rings)
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES - 3 : -2] = [f"... {len(lines) - _MOST_LINES + 1} more; --json has them all"]
        rows += [("", line) for line in lines]
    shown = _table([*rows, *(("note", note) for note in result.notes)])
    return f"{shown}\n\n{format_rings(analysed.rings)}" if analysed.rings else shown


def detached(result: Detached) -> str:
    job = f"--address {result.address} {result.id}"
    started = f"{result.id}; it goes on without this machine"
    return _table([("started", started), ("follow", f"ray job logs --follow {job}"), ("stop", f"ray job stop {job}")])


def status(result: Status) -> str:
    share = result.written_rows * 100 // max(result.rows, 1)
    shards = f"{result.written_shards:,} of {_count(result.shards, 'shard')}"
    model = result.model + (f" at {result.revision[:12]}" if result.revision else "")
    rows = [
        ("state", "done" if result.is_done else "unfinished; if it is not running, submit it again to resume"),
        ("written", f"{result.written_rows:,} of {_count(result.rows, 'row')} ({share}%), {shards}"),
        ("model", model + (f", in {result.precision}" if result.precision else "")),
    ]
    if result.failed_rows:
        rows.append(("failed", _count(result.failed_rows, "row")))
        rows += [("", f"{count:,}: {reason}") for reason, count in result.reasons.items()]
        if rest := result.failed_rows - sum(result.reasons.values()):
            rows.append(("", f"{rest:,} more; each has its reason in '_error'"))
    return _table(rows)


def diagnosis(result: Diagnosis) -> str:
    tables = [_node("here", result.here), *(_node("node", node) for node in result.nodes)]
    tables += [_table([("node", name), ("advice", cause)]) for name, cause in result.silent.items()]
    return "\n\n".join(tables)


def _node(label: str, node: NodeReport) -> str:
    gpus = f"{node.gpus} x {node.gpu or 'NVIDIA'}" if node.gpus else "none that the NVIDIA driver shows"
    backends = "; ".join(f"{', '.join(names)} on the {device.upper()}" for device, names in node.backends.items())
    rows = [
        (label, f"{node.name}, with distinfer {node.version} on Python {node.python}"),
        ("cpu", f"{_count(node.cores, 'core')} of {node.cpu}"),
        ("gpu", gpus),
        ("backends", backends),
        ("libraries", ", ".join(f"{name} {version}" for name, version in node.libraries.items())),
    ]
    return _table([*rows, *(("advice", advice) for advice in node.advice)])


def _batches(rules: BatchRules) -> str:
    size = f"up to {_count(rules.tokens, 'token')}" if rules.tokens else f"up to {_count(rules.most_rows, 'row')}"
    return f"{rules.mode}, {size}" if rules.sequences or rules.most_rows == 1 else size


def _range(sizes: Range) -> str:
    axes = (str(low) if low == high else f"{low}..{high}" for low, high in zip(sizes.low, sizes.high, strict=True))
    return f"[{', '.join(axes)}]"


def _instructions(rank: RankPlan, fetched: tuple[str, ...], rings: Rings) -> list[str]:
    lines, steps = [], schedule(rank, [name for name in fetched if name in rank.outputs])
    for instruction in steps.instructions:
        if instruction.step is None:
            lines.append(f"{instruction.action} {', '.join(steps.slots[slot] for slot in instruction.reads)}")
            continue
        if isinstance(partition := rank.steps[instruction.step], Collective):
            lines.append(partition.described(rings))
            continue
        commonest = [f"{count} {name}" for name, count in partition.operators.items()]
        nodes = _count(sum(partition.operators.values()), "node")
        listed = ", ".join(commonest[:5]) + (", ..." if len(commonest) > 5 else "")
        lines.append(f"run on {partition.backend}: {nodes} ({listed}), {byte_size(partition.weight_bytes)}")
    return lines
