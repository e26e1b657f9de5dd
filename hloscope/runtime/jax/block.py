"""Makes JAX dump what a block of code compiles, and keeps its caches from hiding a compilation."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager

import jax

from hloscope.runtime.jax.private import functions as private
from hloscope.runtime.threads import Block, open_blocks, shared

# Its value is part of the keys of JAX's in-memory caches. With a value for each block, a block compiles a function even
# if another thread has just done so. Older versions of JAX have no such thing.
_CACHE_KEY = jax.make_user_context() if hasattr(jax, "make_user_context") else None


def dump_options(directory: str) -> dict[str, object]:
    """An empty pattern lifts the process's own filter. Any other is matched anew on each call of a CPU's program."""
    return {"xla_dump_to": directory, "xla_dump_hlo_as_text": True, "xla_dump_hlo_module_re": ""}


@contextlib.contextmanager
def dumping_compilations(block: Block) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_dumping_to_innermost_block())
        stack.enter_context(without_cache())
        stack.callback(_copy_to_enclosing_block, block)
        if _CACHE_KEY is not None and threading.current_thread() is block.thread:
            stack.enter_context(_CACHE_KEY(object()))
        jax.clear_caches()  # what was compiled before would otherwise be left out in silence
        yield


@shared
@contextlib.contextmanager
def without_cache() -> Iterator[None]:
    """Turns off the persistent cache, whose hits write no buffer assignment.

    Newer JAX must also forget that it was on.
    """
    from jax.experimental.compilation_cache import compilation_cache

    if not (jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir):
        yield
        return
    try:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
        compilation_cache.reset_cache()


@shared
def _dumping_to_innermost_block() -> AbstractContextManager[None]:
    """XLA reads XLA_FLAGS only once, so the dump options are added to each compilation's own."""
    return private.adding_compile_options(
        lambda: dump_options(blocks[-1].directory) if (blocks := open_blocks()) else {}
    )


def _copy_to_enclosing_block(block: Block) -> None:
    """XLA dumps to one place, but the enclosing block has compiled these modules too."""
    enclosing = [each for each in open_blocks() if each is not block]
    if enclosing:
        for entry in os.scandir(block.directory):
            if entry.is_file():
                shutil.copy(entry.path, enclosing[-1].directory)
