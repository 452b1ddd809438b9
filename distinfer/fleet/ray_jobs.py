"""Hands a job to Ray's job API, so that its driver runs on the cluster's head."""

import logging
import os
from pathlib import Path
from unittest import mock

from distinfer.errors import Refused, TryLater, one_line
from distinfer.fleet.ray_session import fresh_token, require_listening

_AT = ("cluster",)
_USUAL_PORT = 8265


def job_api_address(address: str) -> str:
    """`address` is the job API's own, or the head's."""
    if address.startswith(("http://", "https://")):
        return address.rstrip("/")
    return f"http://{address.removeprefix('ray://').rpartition(':')[0] or address}:{_USUAL_PORT}"


def start_job(address: str, command: str, folder: Path) -> str:
    """Uploads `folder`, runs `command` in the copy, and returns the job's id."""
    from ray.job_submission import JobSubmissionClient

    if ":" in (host := address.partition("://")[2].partition("/")[0]):
        require_listening(host)
    logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
    try:
        # The client lets the environment override the address that it is given.
        with fresh_token(), mock.patch.dict(os.environ, RAY_API_SERVER_ADDRESS=address):
            client = JobSubmissionClient(address)
            return str(client.submit_job(entrypoint=command, runtime_env={"working_dir": str(folder)}))
    except ImportError:
        raise Refused("--detach needs distinfer's 'cluster' extra, here and on the head", _AT) from None
    except Exception as error:  # the client raises RuntimeError and several of its own
        kind = TryLater if isinstance(error, OSError) and "uthenticat" not in str(error) else Refused
        raise kind(f"the job API at {address} did not take the job: {one_line(error)}", _AT) from None
