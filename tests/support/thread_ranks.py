"""A launcher whose ranks are threads. All but the transport is the product's own."""

import pickle
from contextlib import contextmanager

from distinfer.api import plan, submit
from distinfer.comm.post import Post
from distinfer.errors import Lost
from distinfer.fleet.futures import OpenCalls
from distinfer.fleet.placement import Slot
from distinfer.fleet.worker import Worker


def connected_posts(ranks, on_message=lambda *_: None):
    def carry(rank, key, message):
        on_message(rank, key, message)
        posts[rank].deliver(key, pickle.loads(pickle.dumps(message)))

    posts = [Post(rank, carry) for rank in range(ranks)]
    return posts


class Replica:
    def __init__(self, ranks, on_message):
        self.open_calls = OpenCalls()
        self.ranks, self.workers = ranks, [Worker(1, post) for post in connected_posts(ranks, on_message)]

    def call(self, rank, method, *arguments):
        return self.open_calls.add(self.workers[rank].serve(method, *arguments))

    def kill(self):
        self.open_calls.fail(Lost("the replica was ended"))
        for worker in self.workers:
            worker.close()


class Launcher:
    description = "on threads"

    def __init__(self):
        self.on_message = lambda *_: None

    @contextmanager
    def open(self, job, topology, storage, notes):
        self.on_gpu, self._ranks, self._replicas = job.device == "gpu", topology.ranks, job.parallel.replicas or 1
        yield self

    def slots(self):
        return [Slot(number) for number in range(self._replicas)]

    def shrunk(self, replica):
        return None

    def launch(self, slot, ranks=None):
        return Replica(ranks or self._ranks, lambda *message: self.on_message(*message))


def install(monkeypatch):
    launcher = Launcher()
    for module in (submit, plan):
        monkeypatch.setattr(module, "open_launcher", launcher.open)
    return launcher
