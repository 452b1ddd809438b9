"""A real S3 server on loopback: SeaweedFS, or else moto's."""

import json
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pyarrow.parquet as pq
from pyarrow import fs

from tests.support.jobs import wait_until

ACCESS_KEY, SECRET_KEY = "TESTACCESSKEY", "test/secret+key0123456789"
WEED = shutil.which("weed", path=Path(__file__).parents[2] / ".tools/bin") or shutil.which("weed")


@dataclass(frozen=True)
class Bucket:
    endpoint: str
    process: subprocess.Popen
    checks_credentials: bool
    name: str = "bucket"

    @property
    def environment(self):
        return {"AWS_ENDPOINT_URL": self.endpoint, "AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}

    @cached_property
    def client(self):
        keys = {"access_key": ACCESS_KEY, "secret_key": SECRET_KEY}
        return fs.S3FileSystem(**keys, region="us-east-1", endpoint_override=self.endpoint, allow_bucket_creation=True)

    def create(self):
        def has_answered():
            assert self.process.poll() is None, "the S3 server has ended; its log is in pytest's temporary folder"
            with suppress(OSError):
                self.client.create_dir(self.name)
                self.put("ready", b"yes")
                return True

        wait_until(has_answered, 60)
        return self

    def clear(self):
        self.client.delete_dir_contents(self.name)

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def put(self, key, content):
        with self.client.open_output_stream(f"{self.name}/{key}", compression=None) as file:
            file.write(content)

    def keys(self, prefix):
        """Those of files, from the prefix on."""
        found = self.client.get_file_info(fs.FileSelector(f"{self.name}/{prefix}", True, recursive=True))
        return sorted(info.path.removeprefix(f"{self.name}/{prefix}/") for info in found if info.is_file)

    def get(self, key):
        with self.client.open_input_file(f"{self.name}/{key}") as file:
            return file.read()

    def table(self, prefix):
        return pq.read_table(f"{self.name}/{prefix}", filesystem=self.client)

    def upload(self, folder, prefix):
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return self / prefix


@contextmanager
def running(folder):
    """Gives a bucket to `create`."""
    ports = _free_ports(8)
    moto = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(ports[0])]
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(_seaweed(folder, ports) if WEED else moto, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            yield Bucket(f"http://127.0.0.1:{ports[0]}", process, checks_credentials=bool(WEED))
        finally:
            process.kill()
            for left in (path for port in ports for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock")):
                left.unlink()


def _seaweed(folder, ports):
    keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identity = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    return [
        *(WEED, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-master.peers=none"),
        *("-master.volumeSizeLimitMB=1024", "-volume.max=32", "-volume.minFreeSpace=0"),
        *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
    ]


def _free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
