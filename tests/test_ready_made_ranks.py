import shutil

import pytest

import distinfer
from tests.support import rank_programs
from tests.support.jobs import assert_close
from tests.support.random_graphs import random_inputs

pytestmark = pytest.mark.usefixtures("threads")
X = random_inputs(30)["x"]
PAIR = {0: (0, 1)}
SENDS = "(float[N, 4] x) => () { a = Neg(x)  %s }"
RECEIVES = "() => (%s y) { %s }"
SEND = " = distinfer.Send<ring = 0, peer = 1>(a)"
RECV = "y = distinfer.Recv<ring = 0, peer = 0>()"


def test_every_collective(work):
    fetch = {"y": "y", "best": {"tensor": "y", "apply": "argmax"}}
    result = work.score(
        rank_programs.every_collective(work / "model"), {"x": X.tolist()}, fetch=fetch, batch={"rows": 7}
    )
    expected = rank_programs.every_collective_in_numpy(X)
    assert_close(result["y"], expected)
    assert (result["best"].to_pylist(), work.summary.ranks) == (expected.argmax(axis=1).tolist(), 4)


def test_ring_file_elsewhere_is_part_of_the_job(work):
    model = rank_programs.every_collective(work / "model")
    (work / "model/rings.csv").rename(work / "mine.csv")
    with pytest.raises(distinfer.Refused, match=r"has no rings\.csv"):
        work.score(model, {"x": X.tolist()})
    work.score(model, parallel={"rings": "mine.csv"})
    (work / "mine.csv").write_text((work / "mine.csv").read_text().replace("1,3,2", "1,2,3"))
    with pytest.raises(distinfer.Refused, match="graph or weights changed"):
        work.submit()


def test_answer_comes_back_to_the_first_rank(work):
    there = "(float[N, 4] x) => (float[N, 4] y) { \n = distinfer.Send<peer = 1>(x)  y = distinfer.Recv<peer = 1>() }"
    back = "() => () { a = distinfer.Recv<peer = 0>()  b = Neg(a)  \n = distinfer.Send<peer = 0>(b) }"
    assert_close(
        work.score(rank_programs.write(work / "model", PAIR, there, back), {"x": X.tolist()}, batch={"rows": 2})["y"],
        -X,
    )


@pytest.mark.parametrize(
    ("first", "kind", "second", "message"),
    [
        (SEND + SEND, "float[N, 4]", RECV, r"rank 0 waits in '\w+' to send 'a' to rank 1 on ring 0; rank 1 has ended"),
        (
            SEND,
            "float[N, 4]",
            f"z{RECV[1:]}  {RECV}",
            "rank 0 has ended; rank 1 waits in .* to receive 'y' from rank 0",
        ),
        (
            SEND,
            "float[N, 4]",
            f"c = Constant<value_float = 1.0>()  \n{SEND.replace('1>(a', '0>(c')}  {RECV}",
            "do not match",
        ),
        (SEND, "int64[N, 4]", RECV, r"of rank 0 has float32\[\?, 4\], but .* of rank 1 int64\[\?, 4\]"),
        (SEND, "float[N, 5]", RECV, r"of rank 1 float32\[\?, 5\]"),
        (
            SEND.replace("peer = 1", "peer = 2"),
            "float[N, 4]",
            RECV,
            r"names position 2 in ring 0, which has the ranks \[0, 1\]",
        ),
        (SEND.replace("ring = 0", "ring = 3"), "float[N, 4]", RECV, "uses ring 3, which does not hold that rank"),
        (SEND.replace("Send", "Sent"), "float[N, 4]", RECV, "did you mean 'Send'"),
        (SEND.replace("peer", "root"), "float[N, 4]", RECV, "is not a valid Send"),
        ("b = distinfer.AllReduce(a)", "float[N, 4]", RECV, "rank 0 waits in .* to all-reduce 'a' on ring 0"),
    ],
)
def test_programs_that_would_hang_or_misread_are_refused_before_start(work, threads, first, kind, second, message):
    threads.launch = None
    model = rank_programs.write(work / "model", PAIR, SENDS % first, RECEIVES % (kind, second))
    with pytest.raises(distinfer.Refused, match=message):
        work.score(model, {"x": X.tolist()})


def test_folder_that_lacks_a_rank_or_is_split_again(work):
    work.define(rank_programs.every_collective(work / "model"), {"x": X.tolist()})
    with pytest.raises(distinfer.Refused, match="4 ready-made ranks, and is split no further"):
        work.submit("parallel.pipeline=3")
    shutil.rmtree(work / "model/rank_1")
    with pytest.raises(distinfer.Refused, match="has rank_3 but no rank_1"):
        work.submit()


def test_reduce_scatter_of_rows_that_do_not_divide(work):
    assert_close(
        work.score(rank_programs.scattering_rows(work / "model"), {"x": X.tolist()}, batch={"rows": 29})["y"], -2 * X
    )


def test_constant_that_is_sent(work):
    first = "(float[4] k) => () { \n = distinfer.Send<peer = 1>(k) }"
    second = "(float[N, 4] x) => (float[N, 4] y) { k = distinfer.Recv<peer = 0>()  y = Add(x, k) }"
    model = rank_programs.write(work / "model", PAIR, first, second)
    assert_close(work.score(model, {"x": X.tolist()}, feed=[{"value": 2, "to": "k"}])["y"], X + 2)


def test_output_of_one_rank_is_no_input_of_another(work):
    graphs = (f"(float[N] {a}) => (float[N] {b}) {{ {b} = Neg({a}) }}" for a, b in ("xh", "hy"))
    with pytest.raises(distinfer.Refused, match="'h' is one rank's output and another's input"):
        work.score(rank_programs.write(work / "model", PAIR, *graphs), {"x": [1.0]})
