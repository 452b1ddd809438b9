"""A private Ray that outlives the jobs which run on it."""

import os
import subprocess
import sys
from contextlib import contextmanager

HOLD = """
import os, sys
from distinfer.fleet.ray_session import local_ray
with local_ray(num_cpus=2, num_gpus=0) as address:
    print(address, os.environ["RAY_AUTH_TOKEN"], flush=True)
    sys.stdin.read()
"""


@contextmanager
def running(cache):
    """Gives its address and its token."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = {**os.environ, "DISTINFER_CACHE": str(cache)}
    with subprocess.Popen([sys.executable, "-c", HOLD], env=environment, **pipes) as holder:
        yield holder.stdout.readline().split()
