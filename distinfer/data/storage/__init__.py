"""Files on a disk or in an object store, behind one interface."""

from distinfer.data.storage.store import Listing, Stamp, Store
from distinfer.data.storage.stores import Stores

__all__ = ["Listing", "Stamp", "Store", "Stores"]
