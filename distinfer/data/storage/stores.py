"""The stores that a job names, and so the only ones that it contacts."""

from collections.abc import Iterable

from distinfer.data.storage.bucket import Bucket
from distinfer.data.storage.disk import DISK
from distinfer.data.storage.store import Store
from distinfer.job.address import Address
from distinfer.job.storage import StoreOptions


class Stores:
    def __init__(self, locations: Iterable[str] = (), options: StoreOptions | None = None) -> None:
        self._buckets: dict[str, Bucket] = {}
        for address in filter(None, map(Address.parse, locations)):
            self._buckets.setdefault(address.root, Bucket.at(address, options or StoreOptions()))

    def holding(self, path: str) -> Store:
        """Raises KeyError for a bucket that the job does not name."""
        return DISK if path.startswith("/") else self._buckets["/".join(path.split("/", 3)[:3])]

    @staticmethod
    def path_of(location: str) -> str:
        """A location as the job gives it, less its credentials."""
        return str(Address.parse(location) or location)
