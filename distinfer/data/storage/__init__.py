"""Files on a disk or in an object store, behind one interface."""

from distinfer.data.storage.disk import DISK
from distinfer.data.storage.store import Listing, Stamp, Store
from distinfer.data.storage.stores import Stores

__all__ = ["DISK", "Listing", "Stamp", "Store", "Stores"]
