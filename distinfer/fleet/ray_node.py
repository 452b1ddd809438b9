"""`python -m distinfer.fleet.ray_node ARGUMENTS` is `ray start ARGUMENTS`, without the calls to cloud metadata."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from ray._private import node
from ray.scripts import scripts

_start_api_server = node.Node.start_api_server


def _start_api_server_quietly(head: node.Node, **options: Any) -> None:
    """The process that serves the job API looks for its cloud, unless its home holds a cluster config."""
    home = Path(tempfile.mkdtemp(prefix="home-", dir=head.get_session_dir_path()))  # type: ignore[no-untyped-call]
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    token = Path.home() / ".ray/auth_token"
    moved = {"RAY_AUTH_TOKEN_PATH": str(token)} if token.exists() and "RAY_AUTH_TOKEN_PATH" not in os.environ else {}
    with mock.patch.dict(os.environ, {"HOME": str(home), **moved}):
        _start_api_server(head, **options)


if __name__ == "__main__":
    with mock.patch.object(node.Node, "start_api_server", _start_api_server_quietly):
        scripts.start(["--disable-usage-stats", *sys.argv[1:]])
