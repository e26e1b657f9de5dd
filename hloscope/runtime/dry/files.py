"""Keeps a dry run from replacing or deleting a file that existed before it, once any result has been made up.

Python reports each of its own file operations to an audit hook before it happens. HDF5 and TensorFlow open files in
native code, so their entry points are wrapped.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import stat
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from hloscope.runtime.agent.patching import once_imported, patched
from hloscope.runtime.threads import is_own_work

_WRITING = os.O_WRONLY | os.O_RDWR
_TENSORFLOW_PATHS = {
    "DeleteFile": (0,),
    "DeleteRecursively": (0,),
    "RenameFile": (0, 1),
    "CopyFile": (1,),
    "WriteStringToFile": (0,),
}
"""These are the positions of the paths that each of TensorFlow's file functions destroys."""


class FileGuard:
    def __init__(self, started_ns: int, on_loss: Callable[[str], None]) -> None:
        """`on_loss` is given the path of a file that is about to be lost, and must not return."""
        self._started_ns, self._on_loss = started_ns, on_loss
        self._appended: set[tuple[int, int]] = set()
        """These files are older than their dates say, since the script has written to them."""
        self._is_watching = self.is_armed = False
        self.written: dict[str, None] = {}
        """The files that the script made or added to while the guard was armed, in order."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """An audit hook cannot be removed, so this suits only a process that ends with the dry run."""
        if self._is_watching:  # for another framework
            yield
            return
        self._is_watching = True
        sys.dont_write_bytecode = True  # an import would otherwise replace a stale .pyc file
        sys.addaudithook(self._audit)
        with contextlib.ExitStack() as stack:
            stack.enter_context(once_imported("h5py", functools.partial(self._wrap_hdf5, stack)))
            stack.enter_context(once_imported("tensorflow", functools.partial(self._wrap_tensorflow, stack)))
            yield

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & _WRITING:
            self.before_write(arguments[0], appends=bool(arguments[2] & os.O_APPEND))
        elif event == "os.truncate":
            self.before_write(arguments[0])
        elif event == "os.remove":
            self.before_loss(*arguments)
        elif event == "os.rename":
            self.before_loss(arguments[0], arguments[2])
            self.before_loss(arguments[1], arguments[3])

    def before_write(self, path: Any, *, appends: bool = False) -> None:
        if not isinstance(path, (str, bytes, os.PathLike)):  # a file that is open already
            return
        if not appends:
            self.before_loss(path)
        with contextlib.suppress(OSError, ValueError):
            if self._is_old(status := os.stat(path)):
                self._appended.add((status.st_dev, status.st_ino))
        if self.is_armed and not is_own_work():
            self.written[os.path.abspath(os.fsdecode(path))] = None

    def before_loss(self, path: Any, folder: int = -1) -> None:
        """`folder` is the descriptor of the directory that the path starts from, if it has one."""
        if not self.is_armed:
            return
        name = os.fsdecode(path)
        if "://" in name or self._holds_old_file(name, None if folder < 0 else folder):  # a URL's age is not known
            self._on_loss(name)

    def _holds_old_file(self, path: str, folder: int | None) -> bool:
        try:
            status = os.stat(path, dir_fd=folder)
            if not stat.S_ISDIR(status.st_mode):
                return self._is_old(status)
            inside = ((name, parent) for _, _, names, parent in os.fwalk(path, dir_fd=folder) for name in names)
            return any(self._holds_old_file(name, parent) for name, parent in inside)
        except (OSError, ValueError):  # the script's own call will raise the same
            return False

    def _is_old(self, status: os.stat_result) -> bool:
        """An empty file, such as a lock, has nothing to lose."""
        is_older = min(status.st_mtime_ns, status.st_ctime_ns) < self._started_ns
        has_contents = stat.S_ISREG(status.st_mode) and status.st_size > 0
        return has_contents and (is_older or (status.st_dev, status.st_ino) in self._appended)

    def _wrap_hdf5(self, stack: contextlib.ExitStack) -> None:
        def check(file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
            if mode != "r":
                self.before_write(name)

        stack.enter_context(patched(sys.modules["h5py"].File, "__init__", functools.partial(_preceded, check)))

    def _wrap_tensorflow(self, stack: contextlib.ExitStack) -> None:
        native = importlib.import_module("tensorflow.python.lib.io._pywrap_file_io")

        def check(positions: tuple[int, ...], *arguments: Any) -> None:
            for position in positions:
                self.before_loss(arguments[position])

        def check_open(path: Any, mode: Any) -> None:
            self.before_write(path, appends="a" in os.fsdecode(mode))

        def check_checkpoint(saver: Any, prefix: Any, *args: Any, **kwargs: Any) -> None:
            known = sys.modules["tensorflow"].get_static_value(prefix)  # an exported graph only describes a save
            if known is not None:
                self.before_write(os.fsdecode(numpy.asarray(known).item()) + ".index")

        saver = importlib.import_module("tensorflow.python.checkpoint.functional_saver").MultiDeviceSaver
        stack.enter_context(patched(saver, "save", functools.partial(_preceded, check_checkpoint)))
        stack.enter_context(patched(native, "WritableFile", functools.partial(_preceded, check_open)))
        for name, positions in _TENSORFLOW_PATHS.items():
            own = functools.partial(check, positions)
            stack.enter_context(patched(native, name, functools.partial(_preceded, own)))


def _preceded(check: Callable[..., None], original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return original(*args, **kwargs)

    return call
