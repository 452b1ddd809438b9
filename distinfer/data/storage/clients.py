"""Makes pyarrow's client for a bucket. Each client retries passing faults itself, and no denial."""

import datetime
import os
from collections.abc import Callable

from pyarrow import fs

from distinfer.job.address import Address
from distinfer.job.storage import StoreOptions

_S3_RETRIES = 9  # whose pauses double, and add up to 13 s
_CONNECT_SECONDS = 5.0


def endpoint_of(address: Address, options: StoreOptions) -> str | None:
    parameters = address.parameters if address.scheme != "abfs" else {}
    if host := parameters.get("endpoint_override"):
        return host if "://" in host else f"{parameters.get('scheme', 'https')}://{host}"
    usual = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return options.endpoint or (usual if address.scheme == "s3" else None)


def _s3(address: Address, options: StoreOptions) -> fs.FileSystem:
    region = address.parameters.get("region") or options.region
    if options.endpoint:
        region = region or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    scheme, _, host = (options.endpoint or "https://").partition("://")
    access_key, secret_key = address.login or (None, None)
    return fs.S3FileSystem(
        access_key=access_key,
        secret_key=secret_key,
        anonymous=options.anonymous and not address.login,
        region=region or fs.resolve_s3_region(address.bucket),
        scheme=scheme,
        endpoint_override=host.rstrip("/") or None,
        connect_timeout=min(options.timeout, _CONNECT_SECONDS),
        request_timeout=max(options.timeout, 1),
        retry_strategy=fs.AwsDefaultS3RetryStrategy(_S3_RETRIES),
        allow_delayed_open=True,  # a small file takes one request instead of three
    )


def _gs(address: Address, options: StoreOptions) -> fs.FileSystem:
    scheme, _, host = (options.endpoint or "https://").partition("://")
    return fs.GcsFileSystem(
        anonymous=options.anonymous,
        scheme=scheme,
        endpoint_override=host or None,
        retry_time_limit=datetime.timedelta(seconds=3 * options.timeout),  # its own is a quarter of an hour
    )


def _abfs(address: Address, options: StoreOptions) -> fs.FileSystem:
    account, _, domain = address.bucket.partition("@")[2].partition(".")
    if not (account := account or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME", "")):
        raise OSError("no account is named; write abfs://CONTAINER@ACCOUNT.dfs.core.windows.net/PATH")
    scheme, _, host = (options.endpoint or "https://").partition("://")
    cloud = domain.partition(".")[2] or "core.windows.net"
    token = address.query or os.environ.get("AZURE_STORAGE_SAS_TOKEN")
    return fs.AzureFileSystem(
        account,
        account_key=None if token else os.environ.get("AZURE_STORAGE_ACCOUNT_KEY"),
        sas_token=f"?{token.lstrip('?')}" if token else None,
        blob_storage_authority=host or f".blob.{cloud}",
        dfs_storage_authority=host or f".dfs.{cloud}",
        blob_storage_scheme=scheme,
        dfs_storage_scheme=scheme,
    )


CLIENTS: dict[str, Callable[[Address, StoreOptions], fs.FileSystem]] = {"s3": _s3, "gs": _gs, "abfs": _abfs}
