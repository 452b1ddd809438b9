"""Messages between the ranks on one machine."""

import queue
import secrets
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client

import numpy as np
import pytest

from distinfer.comm.neighbours import Neighbours


@pytest.fixture
def pair():
    secret, heard = secrets.token_bytes(32), queue.SimpleQueue()
    return *(Neighbours(rank, secret, lambda *given: heard.put(given)) for rank in range(2)), heard


def test_tensors_arrive_whole_and_other_machines_are_left_to_the_caller(pair):
    first, second, heard = pair
    large = np.random.default_rng(0).standard_normal((700, 900), np.float32)
    tensors = [large, large.T, large[::2, 1:], large[:0], np.array(["text"], object)]
    for number, tensor in enumerate(tensors):
        assert first.send(1, number, tensor)
        assert second.send(0, number, tensor)
        for key, found in (heard.get(timeout=30) for _ in range(2)):
            assert key == number
            np.testing.assert_array_equal(found, tensor, strict=True)
    assert not first.send(2, "key", large)


def test_only_the_replicas_secret_is_answered(pair):
    first, second, heard = pair
    with pytest.raises(AuthenticationError):
        Client(second.address(1), "AF_UNIX", b"another secret")
    assert first.send(1, "key", "message")
    assert heard.get(timeout=30) == ("key", "message")
