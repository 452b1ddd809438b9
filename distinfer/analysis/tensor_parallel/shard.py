"""Shards a program among ranks as Megatron-LM does: column-parallel, then row-parallel, with one all-reduce a block."""

from dataclasses import dataclass

from distinfer.analysis.tensor_parallel.blocks import ATTENTION, MLP, BlockFinder
from distinfer.analysis.tensor_parallel.embeddings import EMBEDDING, find_tables, shard_table
from distinfer.analysis.tensor_parallel.rewriter import Rewriter
from distinfer.analysis.tensor_parallel.rules import RULES
from distinfer.analysis.tensor_parallel.sizes import Probe, Sizes
from distinfer.analysis.tensor_parallel.structure import downstream, is_projection, operator
from distinfer.errors import Refused
from distinfer.program.graph import Program, name_of

__all__ = ["Probe", "Sharded", "shard"]


@dataclass(frozen=True)
class Sharded:
    programs: list[Program]  # one for each rank, with the same nodes and names
    blocks: dict[str, int]  # how many of each kind were sharded
    notes: list[str]  # what stays whole, and why


def shard(program: Program, ranks: int, probe: Probe) -> Sharded:
    """All ranks take the same inputs and give the same outputs. `program` is left as it is."""
    shared = program.clone()
    tables, table_reasons = find_tables(shared, ranks)
    projections = list(filter(is_projection, shared.graph))
    if not projections and not tables:
        raise _nothing_to_shard(_notes(table_reasons))
    candidates = {*projections, *downstream(projections), *(node for nodes in tables.values() for node in nodes)}
    names = {name_of(node) for node in candidates if operator(node) in RULES}
    sizes = Sizes(program, [node for node in program.graph if node.name in names], probe)

    blocks, reasons = BlockFinder(shared, sizes, ranks).find()
    notes = _notes(reasons + table_reasons)
    if not blocks and not tables:
        raise _nothing_to_shard(notes)
    rewriter = Rewriter(shared, sizes, ranks)
    for block in blocks:
        block.trace.apply(rewriter, block.owner_of_label)
    for table, lookups in tables.items():
        shard_table(rewriter, table, lookups)
    counts = {kind: sum(block.kind == kind for block in blocks) for kind in (ATTENTION, MLP)}
    return Sharded(rewriter.finish(), counts | {EMBEDDING: sum(map(len, tables.values()))}, notes)


def _notes(reasons: list[tuple[str, str]]) -> list[str]:
    return [f"{kind} left whole: {reason}" for kind, reason in dict.fromkeys(reasons)]


def _nothing_to_shard(notes: list[str]) -> Refused:
    reason = "; ".join(notes[:3]) or "it has no attention, no pair of dense layers and no large embedding table"
    return Refused(f"nothing in the model can be sharded: {reason}", ("parallel", "tensor"))
