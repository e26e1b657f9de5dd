"""`analyze`, `compare` and `capture`: analyses of code in this process."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from hloscope.api.analysis import Analysis, Path, as_analysis
from hloscope.api.scratch import scratch_directory
from hloscope.api.targets import current_target
from hloscope.model.errors import HloscopeError
from hloscope.runtime.block import dumping
from hloscope.runtime.compiling import has_modules
from hloscope.runtime.in_process import explain_block, explain_subject
from hloscope.runtime.recognise import subject_for
from hloscope.runtime.resident.block import watching
from hloscope.runtime.script.command import new_run_folder


def analyze(fn: Any, /, *args: Any, **kwargs: Any) -> Analysis:
    """Compile `fn(*args, **kwargs)` without running it, and analyse it. It works for a program that does not fit.

    `fn` is a JAX function (plain, jitted or lowered), a `tf.function`, or a compiled Keras model with a batch
    `x, y`. Arguments may be arrays, pytrees, Flax NNX or Equinox models, `jax.ShapeDtypeStruct` or `tf.TensorSpec`.

    >>> import jax
    >>> analyze(lambda x: x + 1, jax.ShapeDtypeStruct((256,), "float32")).allocated_by_kind["output"]
    1024
    """
    return _analyse(fn, args, kwargs, steps=0)


def compare(fn: Any, /, *args: Any, steps: int = 5, **kwargs: Any) -> Analysis:
    """Analyse `fn` as `analyze` does, and also run it op by op `steps` times, so that the eager side is measured.

    NNX state and TensorFlow variables are left as they were. If eager mode runs out of memory, that is reported.
    Inside `target`, the compiled side is the target's, and eager mode still runs on the local device.

    >>> import jax.numpy as jnp
    >>> compare(lambda x: jnp.sin(x) + 1, jnp.ones(256), steps=1).eager.kind
    'measured'
    """
    if steps < 1:
        raise HloscopeError(f"steps must be 1 or more, found {steps}.")
    return _analyse(fn, args, kwargs, steps=steps)


class Capture:
    """What `capture` yields. Once the block has ended, `analysis` is that of its largest program."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._analysis: Analysis | None = None
        self._has_failed = False  # for a block that does not raise its error, as a notebook cell

    @property
    def analysis(self) -> Analysis:
        if self._analysis is None:
            raise HloscopeError("there is no analysis until the block has ended, having compiled something.")
        return self._analysis


@contextlib.contextmanager
def capture(directory: Path) -> Iterator[Capture]:
    """Dump whatever the block compiles into a new folder of `directory`, even if the process has compiled before.

    Raises `HloscopeError` if the block compiled nothing. JAX's in-memory caches are cleared on entry. Threads
    that the block starts are included, and other threads are not. Inside `target`, the block runs and is dumped as
    usual, and `analysis` is the target's plan of that dump. `analysis.resident` lists the arrays left on the device.

    >>> import jax, tempfile
    >>> with capture(tempfile.mkdtemp()) as captured:
    ...     _ = jax.jit(lambda x: x @ x)(jax.numpy.ones((64, 64)))
    >>> captured.analysis.framework
    'jax'
    """
    folder = new_run_folder(os.fspath(directory))
    result = Capture(folder)
    counts: dict[str, Any] = {}
    try:
        with dumping(folder), watching(counts):
            yield result
    except BaseException:
        with contextlib.suppress(HloscopeError):  # the block's own error matters more
            result._analysis = _analyse_block(directory, folder, counts, has_failed=True)
        raise
    if not has_modules(folder):
        os.rmdir(folder)
        raise HloscopeError(
            "the block compiled nothing. It must call a jitted JAX function or a tf.function(jit_compile=True), "
            "in its own thread or in one that it starts. If "
            "that was traced earlier inside another tf.function, as by a first Keras fit(), call model.compile() "
            "again inside the block, or use analyze(model, x, y) or `hloscope run`."
        )
    result._analysis = _analyse_block(directory, folder, counts, has_failed=result._has_failed)


def _analyse_block(directory: Path, folder: str, counts: dict[str, Any], *, has_failed: bool) -> Analysis:
    return as_analysis(Analysis(*explain_block(os.fspath(directory), folder, counts, has_failed=has_failed)), None)


def _analyse(fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], *, steps: int) -> Analysis:
    result: list[object] = []
    with scratch_directory(result) as directory:
        subject = subject_for(fn, args, kwargs)
        files, explanation = explain_subject(subject, current_target(), directory, eager_steps=steps)
        result.append(analysis := Analysis(files, explanation, record=explanation.record))
    return analysis
