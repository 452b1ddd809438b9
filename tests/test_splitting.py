"""Pipeline and tensor splits of many graphs, with ranks as threads."""

import random
import threading
import time
from concurrent.futures import Future

import numpy as np
import onnx
import pytest

import distinfer
from distinfer.cache import Cache
from distinfer.fleet.futures import in_thread
from distinfer.runtime.predictor import Predictor
from tests.support import data, models, rank_programs, reference
from tests.support.jobs import EMBED, FEATURES, assert_close
from tests.support.random_graphs import random_graph, random_inputs

pytestmark = pytest.mark.usefixtures("threads")
TEXTS = data.texts(60, 10, 60)


@pytest.fixture(scope="module")
def embeddings(encoder):
    return reference.embeddings(encoder, map(models.token_inputs, TEXTS))


def planned(work, *overrides):
    return distinfer.plan(work.file, overrides, overwrite=True).plan


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_cut_at_random(work, seed):
    outputs, inputs, chance = (
        random_graph(work / "m.onnx", seed + 100, 40),
        random_inputs(21, seed),
        random.Random(seed),
    )
    work.define("m.onnx", {name: rows.tolist() for name, rows in inputs.items()}, batch={"rows": 4})
    (whole,) = planned(work).partitions
    nodes = onnx.load(Cache().require(whole.graph) / "model.onnx").graph.node
    names = [node.output[0] for node in nodes[:-1] if not node.output[0].startswith("fetch/")]
    cuts = chance.sample(names, min(len(names), chance.randint(1, 4)))
    split = {"cuts": cuts} if seed % 2 else {"pipeline": len(cuts) + 1}
    result = work.score("m.onnx", batch={"rows": 4}, parallel={**split, "micro_batches": chance.randint(1, 5)})
    assert work.summary.ranks == len(cuts) + 1
    for name, expected in zip(outputs, reference.session(work / "m.onnx").run(outputs, inputs), strict=True):
        assert_close(result[name], expected)


@pytest.mark.parametrize(
    ("replicas", "pipeline", "tensor"), [(1, 4, 1), (2, 2, 1), (1, 1, 3), (2, 1, 2), (2, 3, 2), (1, 5, 4)]
)
def test_any_mix(work, encoder, embeddings, replicas, pipeline, tensor):
    parallel = {"replicas": replicas, "pipeline": pipeline, "tensor": tensor}
    assert_close(
        work.score(encoder, {"text": TEXTS}, parallel=parallel, shard={"rows": 7}, **EMBED)["embedding"], embeddings
    )
    assert work.summary.ranks == replicas * pipeline * tensor


def test_fp16_is_sharded_as_far_as_fp32(work, encoder, embeddings):
    result = work.score(encoder, {"text": TEXTS}, parallel={"pipeline": 2, "tensor": 2}, precision="fp16", **EMBED)
    assert_close(result["embedding"], embeddings, 5e-3)
    fired = {report.name: report.changes for report in planned(work).passes}
    assert [fired[f"shard {kind}"] for kind in ("attention", "mlp", "embedding")] == [2, 2, 1]


def test_own_ring_file_with_one_ring_for_all_stages(work, encoder, embeddings):
    (work / "rings.csv").write_text("[ring_id -> ranks]\n5,2,0,1\n[rank -> ring_ids]\n0,5\n1,5\n2,5\n")
    result = work.score(encoder, {"text": TEXTS}, parallel={"pipeline": 3, "rings": "rings.csv"}, **EMBED)
    assert_close(result["embedding"], embeddings)


def test_stages_are_balanced_and_cut_where_little_crosses(work):
    model = models.encoder(work / "model", width=128, layers=6)
    ranks = planned(work.define(model, {"text": TEXTS}, parallel={"pipeline": 3}, **EMBED)).ranks
    assert [rank.partitions[0].operators["Softmax"] for rank in ranks] == [2, 2, 2]
    # The hidden state and the mask's bias; the mask itself is an input, which the leader sends.
    assert [len(rank.steps[-1].inputs) for rank in ranks[:2]] == [2, 2]
    assert ranks[2].inputs == ("attention_mask",)
    whole = planned(work, "parallel.pipeline=1").ranks[0].weight_bytes
    assert sum(rank.weight_bytes for rank in ranks) == pytest.approx(whole, rel=0.01)


def test_named_cuts_and_a_fetch_from_an_early_stage(work, encoder, embeddings):
    fetch = {**EMBED["fetch"], "early": {"tensor": "attended0", "apply": "cls_pool"}}
    alone = work.score(encoder, {"text": TEXTS}, feed=EMBED["feed"], fetch=fetch)
    result = work.score(encoder, feed=EMBED["feed"], fetch=fetch, parallel={"cuts": ["attended1", "hidden0"]})
    assert_close(result["embedding"], embeddings)
    assert_close(result["early"], alone["early"].to_pylist())
    assert [
        "hidden0" in planned(work).ranks[0].steps[-1].inputs,
        "attended1" in planned(work).ranks[1].steps[-1].inputs,
    ] == [True, True]


@pytest.mark.parametrize(
    ("parallel", "message"),
    [
        ({"cuts": ["hiden0"]}, "did you mean 'hidden0'"),
        ({"cuts": ["input_ids"]}, "no cut can follow it"),
        ({"cuts": ["hidden0"], "pipeline": 3}, "3 stages need 2 cuts, not 1"),
        ({"pipeline": 500}, r"can be cut into \d+ stages at most"),
        ({"cuts": ["hidden0"], "memory": "1kB"}, r"stage \d needs .*B, and a rank has 1\.0 kB"),
    ],
)
def test_splits_that_cannot_be(work, encoder, parallel, message):
    with pytest.raises(distinfer.Refused, match=message):
        distinfer.plan(work.define(encoder, {"text": TEXTS}, parallel=parallel, **EMBED).file)


def test_graph_with_nothing_to_shard(work, resnet):
    with pytest.raises(distinfer.Refused, match=r"parallel\.tensor: nothing in the model can be sharded"):
        work.score(resnet, {"image": data.jpegs(2)}, feed=[{"image": "image"}], parallel={"tensor": 2})


def test_model_that_does_not_fit_is_split_by_itself(work):
    model, table = models.mlp(work / "m.onnx", (32, *[500] * 7, 1)), data.features(40)  # six layers of 1 MB
    options = {"feed": FEATURES, "batch": {"rows": 8}}
    result = work.score(model, table, parallel={"memory": "2.3MB"}, **options)
    assert_close(result["score"], reference.tabular(model, table))
    assert work.summary.ranks == 3
    assert work.summary.notes == ["split into 3 stages, since a rank has 2.3 MB, and with 1 stage one needs 6.1 MB"]
    assert all(rank.weight_bytes + rank.activation_bytes <= 2.3e6 for rank in planned(work).ranks)
    with pytest.raises(distinfer.Refused, match=r"with 2 stages one needs 3\.\d MB; it fits with pipeline: 3"):
        work.score(model, parallel={"memory": "2.3MB", "pipeline": 2}, **options)
    with pytest.raises(distinfer.Refused, match=r"no number of stages needs under 1\.0 MB"):
        work.score(model, parallel={"memory": "0.6MB"}, **options)
    assert work.score(model, parallel={"memory": "0.6MB", "tensor": 2}, **options)["_error"].null_count == 40


@pytest.mark.parametrize("parallel", [{"pipeline": 3}, {"tensor": 2}, {"pipeline": 2, "tensor": 2}])
@pytest.mark.parametrize("fails_early", [True, False])
def test_row_that_fails_in_any_stage_fails_alone(work, parallel, fails_early):
    look_up = "places = Cast<to = 7>(%s)  found = GatherElements<axis = 1>(%s, places)"
    block = "a = MatMul(%s, w1)  b = Relu(a)  c = MatMul(b, w2)"
    body = (
        f"{look_up % ('i', 'x')}  {block % 'found'}  y = Neg(c)"
        if fails_early
        else f"{block % 'x'}  {look_up % ('i', 'c')}  y = Neg(found)"
    )
    model = models.from_text(
        work / "m.onnx",
        f"(float[N, 4] x, float[N, 4] i) => (float[N, 4] y) {{ {body} }}",
        w1=rank_programs.W1,
        w2=rank_programs.W2,
    )
    x = random_inputs(50)["x"]
    table = {"x": x.tolist(), "i": [[0, 1, 2, 9 if row in (7, 30) else 3] for row in range(50)]}
    result = work.score(model, table, parallel=parallel, batch={"rows": 8}, max_failed=0.1)
    assert [row for row, error in enumerate(result["_error"].to_pylist()) if error] == [7, 30]
    assert_close(
        result["y"].drop_null(), np.delete(-np.maximum(x @ rank_programs.W1, 0) @ rank_programs.W2, [7, 30], 0)
    )
    assert work.summary.restarts == 0


def test_credits_bound_what_is_in_flight_and_shards_do_not_drain_it(work, mlp, threads, monkeypatch):
    sent, answered, levels, start = [], [], [], Predictor.start

    def on_message(rank, key, message):
        if key[0] == "header":
            sent.append(key)
            levels.append(len(sent) - len(answered))
        answered.extend([key] * (key[0] == "answer"))

    def slow_last_stage(self, inputs, outputs, *_):
        time.sleep(0.02 * bool(outputs))
        return start(self, inputs, outputs)

    threads.on_message = on_message
    monkeypatch.setattr(Predictor, "start", slow_last_stage)
    work.score(
        mlp,
        data.features(240),
        feed=FEATURES,
        parallel={"pipeline": 2, "micro_batches": 3},
        batch={"rows": 4},
        shard={"rows": 24},
    )
    assert max(levels) == 3
    assert min(levels[-55:]) >= 2


def test_error_that_only_one_rank_sees_restarts_the_replica(work, mlp, monkeypatch):
    calls, start = iter(range(10**6)), Predictor.start

    def fails_once(self, inputs, outputs, *_):
        if outputs and next(calls) == 20:
            raise RuntimeError("the device fell over")
        return start(self, inputs, outputs)

    monkeypatch.setattr(Predictor, "start", fails_once)
    table = data.features(200)
    result = work.score(mlp, table, feed=FEATURES, parallel={"pipeline": 2}, batch={"rows": 4}, shard={"rows": 20})
    assert_close(result["score"], reference.tabular(mlp, table))
    assert work.summary.restarts == 1
    assert "rank 1 failed: RuntimeError: the device fell over" in work.summary.notes[0]


def test_rank_that_answers_but_is_stuck_is_restarted(work, mlp, monkeypatch):
    calls, start, released = iter(range(10**6)), Predictor.start, threading.Event()

    def stuck_once(self, inputs, outputs, *_):
        if outputs and next(calls) == 20:
            released.wait()
        return start(self, inputs, outputs)

    monkeypatch.setattr(Predictor, "start", stuck_once)
    table = data.features(200)
    result = work.score(
        mlp, table, feed=FEATURES, parallel={"pipeline": 2, "deadline": 1}, batch={"rows": 4}, shard={"rows": 20}
    )
    released.set()
    assert_close(result["score"], reference.tabular(mlp, table))
    assert "it scored no row for" in work.summary.notes[0]


def test_tokenised_rows_as_long_as_the_model_takes(work, encoder):
    rows = [models.token_inputs(" ".join((data.WORDS * 2)[:length])) for length in (62, 5, 30)]
    table = {name: [row[name][0] for row in rows] for name in rows[0]}
    feed = [{"column": name, "pad": 0} for name in table]
    result = work.score(encoder, table, feed=feed, fetch=EMBED["fetch"], parallel={"pipeline": 2})
    assert_close(result["embedding"], reference.embeddings(encoder, rows))


def test_weights_that_are_dequantised_up_front_go_with_their_layers(work):
    unpack = "".join(f"w{n} = DequantizeLinear(q{n}, scale)  " for n in range(4))
    layers = "".join(f"m{n} = MatMul(h{n}, w{n})  h{n + 1} = Tanh(m{n})  " for n in range(4))
    weights = {f"q{n}": np.full((64, 64), n + 1, np.int8) for n in range(4)}
    graph = f"(float[N, 64] h0) => (float[N, 64] h4) {{ {unpack}{layers} }}"
    work.define(
        models.from_text(work / "m.onnx", graph, scale=np.float32(0.01), **weights), {"h0": np.eye(64).tolist()}
    )
    assert [rank.weight_bytes // 4096 for rank in planned(work, "parallel.pipeline=4").ranks] == [1] * 4


@pytest.mark.parametrize("pipeline", [1, 2])
def test_output_that_is_a_constant(work, pipeline):
    graph = "(float[1, 2] x) => (float[1, 2] y, float[1, 2] z) { a = Neg(x)  y = Abs(a)  z = Identity(w) }"
    model = models.from_text(work / "m.onnx", graph, w=np.float32([[7, 8]]))
    (row,) = work.score(model, {"x": [[1, 2]]}, parallel={"pipeline": pipeline}).to_pylist()
    assert (row["y"], row["z"]) == ([1, 2], [7, 8])


def test_lost_node_with_many_idle_replicas_costs_the_last_shard_one_attempt(work, mlp, threads):
    replicas, launch, silence = [], threads.launch, threading.Event()

    def launch_on_two_nodes(slot):
        replicas.append(replica := launch(slot))
        call, on_doomed_node = replica.call, len(replicas) <= 6

        def call_unless_cut(rank, method, *arguments):
            if method == "open" and not on_doomed_node:  # the healthy node comes a little later
                return in_thread(lambda: time.sleep(2) or call(rank, method, *arguments).result())
            if method == "score" and on_doomed_node:
                return in_thread(lambda: time.sleep(1) or silence.set() or threading.Event().wait())
            return Future() if on_doomed_node and silence.is_set() else call(rank, method, *arguments)

        replica.call = call_unless_cut
        return replica

    threads.launch = launch_on_two_nodes
    result = work.score(mlp, data.features(5), feed=FEATURES, parallel={"replicas": 7, "deadline": 2})
    assert (len(result), work.summary.restarts) == (5, 6)
