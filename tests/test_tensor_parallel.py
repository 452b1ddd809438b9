from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from distinfer.analysis.simplify import simplify
from distinfer.analysis.tensor_parallel.shard import shard
from distinfer.backends.onnxruntime import OnnxRuntime, Setup
from distinfer.cache import Cache
from distinfer.errors import Refused
from distinfer.models.onnx_file import load_onnx
from distinfer.program.graph import values_by_name, weight_bytes
from distinfer.program.inference import infer_shapes
from tests.support import blocks, models, reference
from tests.support.blocks import HEAD, HEADS, WIDTH, Layer, run_ranks

VARIED = [(1, 5), (2, 8), (3, 4)]
UNSEEN = [(4, 11), (1, 1), (HEADS, HEAD)]
# Batches that are all alike, with sizes that could pass for the number of heads or their size.
MISLEADING = [[(1, 1)], [(1, HEAD)], [(HEADS, HEAD)], [(2, HEADS)]]


def prepared(path):
    program, _ = load_onnx(Path(path))
    simplify(program)
    infer_shapes(program)
    return program


def batch_for(program, rows, tokens):
    random, batch = np.random.default_rng([rows, tokens]), {}
    for value in program.graph.inputs:
        shape = [size if isinstance(size, int) else (rows, tokens)[axis] for axis, size in enumerate(value.shape)]
        if value.dtype == ir.DataType.FLOAT:
            batch[value.name] = random.standard_normal(shape, np.float32)
        elif value.name == "attention_mask":
            batch[value.name] = (np.arange(tokens) <= random.integers(tokens, size=(rows, 1))).astype(np.int64)
        else:
            batch[value.name] = (
                random.integers(-30, 30, shape) if value.name == "input_ids" else random.integers(2, size=shape)
            )
    return batch


def sharded(program, ranks, probed=VARIED):
    def probe(values):
        observed = program.clone()
        by_name = values_by_name(observed)
        observed.graph.outputs[:] = [by_name[value.name] for value in values]
        run = OnnxRuntime(Cache(), Setup()).evaluate(observed)
        return [run(batch_for(program, *sizes)) for sizes in probed]

    return shard(program, ranks, probe)


def checked(path, ranks, probed=VARIED):
    """Shards the model, and compares every rank with plain ONNX Runtime on shapes that were not probed."""
    program = prepared(path)
    result = sharded(program, ranks, probed)
    batches, plain = [batch_for(program, *sizes) for sizes in UNSEEN], reference.session(path)
    for batch, by_rank in zip(batches, run_ranks(result.programs, batches), strict=True):
        expected = plain.run(None, batch)
        for outputs in by_rank:
            for output, wanted in zip(outputs, expected, strict=True):
                np.testing.assert_allclose(output, wanted, rtol=0, atol=1e-4, strict=True)
    assert len({str(outline(program)) for program in result.programs}) == 1
    assert len(all_reduces(result.programs[0])) == sum(result.blocks.values())
    return result


def outline(program):
    return [
        (
            node.name,
            node.op_type,
            dict(node.attributes),
            [value and value.name for value in (*node.inputs, *node.outputs)],
        )
        for node in program.graph
    ]


def all_reduces(program):
    return [node for node in program.graph if (node.domain, node.op_type) == ("distinfer", "AllReduce")]


def held_bytes(program):
    return weight_bytes(program.graph.initializers.values())


def counts(attention=0, mlp=0, embedding=0):
    return {"attention": attention, "mlp": mlp, "embedding": embedding}


def layer(folder, build, opset=18, **outputs):
    g = Layer()
    return g.finish(folder / "model.onnx", build(g), opset, **outputs)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_minilm(minilm_folder, ranks):
    path = minilm_folder / "onnx/model.onnx"
    result = checked(path, ranks, probed=[(2, 32)] if ranks == 3 else VARIED)
    assert (result.blocks, result.notes) == (counts(6, 6, 1), [])
    assert len(all_reduces(result.programs[0])) == 13
    assert max(map(held_bytes, result.programs)) < (1 / ranks + 0.02) * path.stat().st_size


@pytest.mark.parametrize("ranks", [2, 3])
def test_encoder(encoder, ranks):
    result = checked(f"{encoder}/model.onnx", ranks)
    assert (result.blocks, result.notes) == (counts(2, 2, 1), [])


def test_more_ranks_than_heads_leaves_attention_whole(encoder):
    result = checked(f"{encoder}/model.onnx", 5)
    assert result.blocks == counts(mlp=2, embedding=1)
    assert result.notes == ["attention left whole: 4 heads cannot be shared among 5 ranks"]


@pytest.mark.parametrize(("widths", "pairs"), [((32, 64, 32, 1), 1), ((8, 7, 9, 11, 2), 2)])
def test_dense_layers_are_sharded_in_pairs(tmp_path, widths, pairs):
    result = checked(models.mlp(tmp_path / "mlp.onnx", widths), 3)
    assert (result.blocks, result.notes) == (counts(mlp=pairs), [])


def test_ranks_keep_names_and_types_and_the_program_is_untouched(encoder):
    program = prepared(f"{encoder}/model.onnx")
    before, original = ir.to_proto(program), values_by_name(program)
    for rank in sharded(program, 2).programs:
        assert rank.opset_imports["distinfer"] == 1
        assert held_bytes(rank) < 0.6 * held_bytes(program)
        for node in all_reduces(rank):
            total = node.outputs[0]
            assert (total.dtype, len(total.shape)) == (original[total.name].dtype, 3)
        assert all(value.dtype and value.shape is not None for node in rank.graph for value in node.outputs)
        matrices = [node.inputs[1].const_value for node in rank.graph if node.op_type == "MatMul"]
        assert sum(isinstance(matrix, ir.LazyTensor) for matrix in matrices) == 12
    assert ir.to_proto(program) == before


@pytest.mark.parametrize("probed", [VARIED, *MISLEADING], ids=str)
@pytest.mark.parametrize(
    ("build", "opset"),
    [
        (blocks.fused_then_split, 11),
        (blocks.fused_then_reshaped, 13),
        (blocks.fused_within_heads, 18),
        (blocks.grouped_rotary, 18),
        (blocks.biased_by_head, 18),
        (blocks.heads_among_rows, 18),
        (blocks.attention_operator, 23),
    ],
)
def test_forms_of_attention(tmp_path, build, opset, probed):
    result = checked(layer(tmp_path, build, opset), 2, probed)
    assert (result.blocks, result.notes) == (counts(attention=1), [])


@pytest.mark.parametrize(
    ("build", "kind", "ranks", "largest_share"),
    [
        (blocks.fused_then_split, "attention", 4, 2 / 6),
        (blocks.fused_then_reshaped, "attention", 6, 1 / 6),
        (blocks.grouped_rotary, "attention", 3, 1 / 3),
        (blocks.grouped_rotary, "attention", 6, 1 / 3 + 2 / 3 / 6),  # keys and values stay whole
        (blocks.gated, "mlp", 4, 13 / 50),
        (blocks.gated_and_fused, "mlp", 4, 13 / 50),
    ],
)
def test_each_rank_holds_only_its_share(tmp_path, build, kind, ranks, largest_share):
    path = layer(tmp_path, build, opset=13)
    result = checked(path, ranks)
    assert result.blocks == counts(**{kind: 1})
    assert max(map(held_bytes, result.programs)) < (largest_share + 0.08) * held_bytes(prepared(path))


def test_a_single_key_head_stays_whole_on_every_rank(tmp_path):
    result = checked(layer(tmp_path, lambda g: blocks.grouped_rotary(g, key_heads=1)), 2)
    assert result.blocks == counts(attention=1)
    assert result.notes == ["keys and values left whole: their heads cannot be shared among 2 ranks"]


def test_a_weight_shared_by_blocks_is_held_once(tmp_path):
    def build(g):
        weight, x = g.normal(WIDTH, 512, scale=0.05), "x"
        for _ in range(2):
            x = g("MatMul", g("Tanh", g("MatMul", x, weight)), g("Transpose", weight))
        return x

    result = checked(layer(tmp_path, build), 2)
    assert result.blocks == counts(mlp=2)
    assert [held_bytes(program) for program in result.programs] == [WIDTH * 256 * 4] * 2


def lookup(folder, rows, body="y = Gather(table, input_ids)"):
    table = np.random.default_rng(0).standard_normal((rows, 16), np.float32)
    graph = f"(int64[rows, tokens] input_ids) => (float[rows, tokens, ?] y) {{ {body} }}"
    return models.from_text(folder / "model.onnx", graph, table=table)


def test_ids_wrap_and_fail_as_they_do_in_the_whole_table(tmp_path):
    result = checked(lookup(tmp_path, 30), 4)
    assert result.blocks == counts(embedding=1)
    with pytest.raises(InvalidArgument, match="out of data bounds"):
        run_ranks(result.programs, [{"input_ids": np.array([[30]])}])


def refusal(path, ranks=2, probed=VARIED):
    with pytest.raises(Refused, match="nothing in the model can be sharded") as caught:
        sharded(prepared(path), ranks, probed)
    assert caught.value.at == ("parallel", "tensor")
    return str(caught.value)


def test_refuses_a_model_without_blocks(resnet, tmp_path):
    assert "no attention, no pair of dense layers" in refusal(f"{resnet}/model.onnx")
    assert "no large embedding table" in refusal(lookup(tmp_path, 2))


def test_refuses_a_tied_table(tmp_path):
    body = "x = Gather(table, input_ids) head = Transpose(table) y = MatMul(x, head)"
    assert "needs the whole table" in refusal(lookup(tmp_path, 1000, body))


def branch_on(g, wide):
    body = onnx.parser.parse_graph(f"g () => (float[?, ?, ?] z) {{ z = Neg({wide}) }}")
    return g("If", g("Greater", g("Size", "x"), g.ints(0)), then_branch=body, else_branch=body)


def test_a_branch_reads_the_sum_over_the_ranks(tmp_path):
    def build(g):
        return branch_on(g, g("MatMul", g("Relu", g.linear("x", WIDTH, 10)), g.normal(10, 3)))

    assert checked(layer(tmp_path, build), 2).blocks == counts(mlp=1)


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda g, x: g("LayerNormalization", x, g.normal(WIDTH)), "LayerNormalization works along the axis"),
        (lambda g, x: g("Sub", x, g("ReduceMean", x, g.ints([2]))), "ReduceMean works along the axis"),
        (lambda g, x: g("Softmax", x), "Softmax works along the axis"),
        (lambda g, x: g("Gather", x, g.ints(np.arange(WIDTH)[::-1]), axis=2), "Gather works along the axis"),
        (lambda g, x: g("CumSum", x, g.ints(2)), "CumSum cannot take a split tensor"),
        (branch_on, "a loop or branch reads"),
    ],
)
def test_refuses_what_needs_all_features(tmp_path, between, reason):
    path = layer(tmp_path, lambda g: g.linear(between(g, g.linear("x", WIDTH, WIDTH)), WIDTH, WIDTH))
    assert f"mlp left whole: {reason}" in refusal(path)


def test_refuses_attention_whose_weights_are_fetched(tmp_path):
    path = layer(tmp_path, lambda g: g.merge(g.attend(g.heads(), g.heads(), g.heads())), weights=True)
    assert refusal(path).endswith("attention left whole: a tensor inside is an output of the graph")


def test_refuses_more_ranks_than_heads(tmp_path):
    assert "6 heads cannot be shared among 7 ranks" in refusal(layer(tmp_path, blocks.fused_then_reshaped), 7)


def test_softmax_before_opset_13_covers_the_heads_too(tmp_path):
    path = layer(tmp_path, lambda g: g.merge(g("Softmax", g.heads(), axis=0)), opset=11)
    assert "Softmax works along the axis" in refusal(path)


@pytest.mark.parametrize("probed", [VARIED, *MISLEADING], ids=str)
def test_a_length_is_not_taken_for_a_head_size(tmp_path, probed):
    def build(g):
        scrambled = g("Softmax", g.reshape(g.linear("x", WIDTH, WIDTH), "rows", WIDTH, "tokens"))
        return g.linear(g.reshape(scrambled, "rows", "tokens", WIDTH), WIDTH, WIDTH)

    assert "Reshape may mix the split axis" in refusal(layer(tmp_path, build), probed=probed)
