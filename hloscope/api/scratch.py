"""Temporary dumps, which last as long as their analysis."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import weakref
from collections.abc import Iterator


@contextlib.contextmanager
def scratch_directory(keep_for: list[object]) -> Iterator[str]:
    """Yields a temporary directory that lasts as long as anything that the block puts into `keep_for`."""
    # The directory is removed when the last reference to `lease` goes.
    directory, lease = tempfile.mkdtemp(prefix="hloscope-"), set[object]()
    weakref.finalize(lease, shutil.rmtree, directory, ignore_errors=True)
    try:
        yield directory
    finally:
        for owner in keep_for:
            weakref.finalize(owner, lease.clear)  # a bound method keeps the lease alive until the owner goes
        del lease
