import pytest

import distinfer
from distinfer.fleet import cluster, ray_launcher
from distinfer.fleet.placement import Demand, Node
from distinfer.fleet.reach import Storage
from distinfer.fleet.watch import Deadlines, Watch
from distinfer.job.source import JobSource
from distinfer.program.topology import Topology

NODES = [Node("head", 0, 0), Node("small", 8, 1), Node("large", 32, 4)]


def slots(stages, tensor, on_gpu, replicas=None, nodes=NODES, **options):
    demand = Demand(Topology.grid(stages, tensor), on_gpu, replicas, **options)
    demand.require_fit(nodes)
    return [slot.cpus for slot in demand.slots(nodes)]


def test_by_default_replicas_fill_the_gpus_or_the_cpu_nodes():
    assert slots(1, 1, on_gpu=False) == [8, 32]
    assert slots(1, 1, on_gpu=True) == [8] * 5
    assert slots(2, 1, on_gpu=True) == [8] * 2
    assert slots(1, 3, on_gpu=True) == [10]
    assert slots(2, 2, on_gpu=True, share_gpu=True) == [2] * 5
    assert slots(2, 1, on_gpu=False) == [16]


def test_ranks_may_share_cores():
    laptop = [Node("laptop", 2, 0)]
    assert [slots(stages, 1, False, nodes=laptop) for stages in (2, 3, 8)] == [[1], [0.5], [0.25]]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 1, True, 6), r"6 replicas of 1 rank need 6 GPUs, and there are 5 \(1 x 1, 1 x 4 on a node\)"),
        ((1, 5, True), "1 replica of 5 ranks need 5 GPUs, with 5 ranks on one node, and there are 5"),
        ((2, 2, False, 41), "need 41 CPUs, even at four ranks to each, with 2 ranks on one node, and there are 40"),
    ],
)
def test_job_that_can_never_fit_is_refused_with_the_numbers(shape, message):
    with pytest.raises(distinfer.Refused, match=message):
        slots(*shape)


def test_groups_of_unequal_size_fill_a_node():
    Demand(Topology(((0, 1), (2,))), True).require_fit([Node("only", 4, 3)])
    with pytest.raises(distinfer.Refused):
        Demand(Topology(((0, 1), (2,))), True).require_fit([Node(name, 4, 1) for name in "abc"])


def test_gpus_that_an_autoscaler_can_add_count(monkeypatch):
    monkeypatch.setattr(ray_launcher, "live_nodes", lambda: [Node("head", 4, 0)])
    monkeypatch.setattr(ray_launcher, "growth", lambda: {"CPU": 68, "GPU": 8})

    def launcher(replicas):
        job = JobSource({"model": "m", "input": "i", "output": "o", "parallel": {"replicas": replicas}}).job
        return cluster._on_cluster(job, Topology.grid(2, 1), Storage([], None), "")

    assert (launcher(4).on_gpu, len(launcher(4).slots())) == (True, 4)
    with pytest.raises(distinfer.Refused, match="need 10 GPUs, and there are 8"):
        launcher(5)


def test_slow_job_is_not_taken_for_a_stuck_one():
    watch = Watch(Deadlines(100), now=0)
    assert watch.answered(0, has_work=False, now=5000) is None
    assert watch.answered(0, has_work=True, now=5090) is None
    assert watch.answered(10, has_work=True, now=5095) is None
    assert watch.answered(10, has_work=True, now=5900) is None  # within ten times its longest pause
    assert watch.answered(10, has_work=True, now=6100) == "it scored no row for 1005 s"


def test_no_wait_is_unbounded():
    watch = Watch(Deadlines(100), now=0)
    watch.asked = 0
    assert (watch.overdue(900), watch.overdue(1100)) == (None, "a rank did not answer for 1100 s")
    watch.answered(0, has_work=False, now=1100)
    assert "not ready after 6001 s" in watch.overdue(6001)
    watch.ready, watch.asked = True, 7000
    assert watch.overdue(7101) == "a rank did not answer for 101 s"
