"""What a job never does unasked: reach for the network, unpickle a stored file, or run a model's code."""

import json
import pickle
import pickletools
import subprocess
import sys

import pytest

from tests.support import hosts, models
from tests.support.jobs import EMBED

# In a network namespace of its own, the kernel counts each packet and each attempt that found no route.
COUNTS_PACKETS = """
import socket, subprocess, sys, distinfer

def attempts():
    names, values = (line.split() for line in open("/proc/net/snmp") if line.startswith("Ip:"))
    return sum(int(value) for name, value in zip(names, values) if name in ("OutRequests", "OutNoRoutes"))

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
distinfer.submit(sys.argv[1])
print(attempts())
with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
    print(attempts())
"""


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def is_pickle(content):
    try:
        return len(list(pickletools.genops(content))) > 2
    except Exception:
        return False


@pytest.mark.skipif(not hosts.available(), reason="needs root and iproute2, to make a network namespace")
def test_local_job_sends_no_packet(work, encoder):
    work.define(encoder, {"text": ["river", "garden"]}, **EMBED)
    line = ["unshare", "-n", sys.executable, "-c", COUNTS_PACKETS, work.file]
    by_the_job, with_one_connection = map(int, subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout.split())
    assert (by_the_job, with_one_connection > 0) == (0, True)


def test_no_pickle_is_stored_and_no_code_beside_a_model_is_run(work, cache_folder):
    model, sprung = work / "model", work / "sprung"
    models.encoder(model)
    (model / "custom.py").write_text(f"open({str(sprung)!r}, 'w')")
    (model / "pytorch_model.bin").write_bytes(trap := pickle.dumps(Trap(sprung)))
    for name in ("config.json", "tokenizer_config.json"):
        settings = json.loads((model / name).read_text()) if (model / name).exists() else {}
        wishes = {"AutoConfig": "custom.A", "AutoModel": "custom.B", "AutoTokenizer": ["custom.C", None]}
        (model / name).write_text(json.dumps(settings | {"auto_map": wishes}))
    work.score("model", {"text": ["river", "garden"]}, **EMBED)
    stored = [path for folder in (cache_folder, work.output) for path in folder.rglob("*") if path.is_file()]
    assert (len(stored) > 5, is_pickle(trap), sprung.exists()) == (True, True, False)
    assert [path for path in stored if is_pickle(path.read_bytes())] == []
