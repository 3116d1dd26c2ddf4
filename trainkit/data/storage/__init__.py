"""Where data files are: on a disk, or at an address. The readers see only `Storage`."""

from trainkit.addresses import is_address
from trainkit.data.storage.bucket import Bucket
from trainkit.data.storage.disk import Disk
from trainkit.data.storage.interface import Storage

DISK, BUCKET = Disk(), Bucket()


def storage_of(path: str) -> Storage:
    return BUCKET if "://" in path and is_address(path) else DISK
