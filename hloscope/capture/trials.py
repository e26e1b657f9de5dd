"""The remedies that need no change of code, as ways to compile a subject again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hloscope.capture.subject import Subject
from hloscope.model.errors import HloscopeError
from hloscope.model.names import JAX

_FUSIONS, _ORDER = ("fusion_fan_in", "fusion_fan_out"), ("early_schedule", "fragmentation")
# name, backend, option, value, the causes that it aims at
_OPTIONS: tuple[tuple[str, str | None, str, object, tuple[str, ...]], ...] = (
    ("no fusion", "cpu", "xla_disable_hlo_passes", "fusion", _FUSIONS),
    ("no fusion", "gpu", "xla_disable_hlo_passes", "priority-fusion", ("fusion_fan_in",)),
    ("no multi-output fusion", "gpu", "xla_disable_hlo_passes", "multi_output_fusion", ("fusion_fan_out",)),
    ("no merging of repeated work", None, "xla_disable_hlo_passes", "cse", ("merged_recompute",)),
    ("no concurrency scheduler", "cpu", "xla_cpu_enable_concurrency_optimized_scheduler", False, _ORDER),
    ("memory scheduler", "cpu", "xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED", _ORDER),
    ("no latency-hiding scheduler", "gpu", "xla_gpu_enable_latency_hiding_scheduler", False, _ORDER),
    ("no latency-hiding scheduler", "tpu", "xla_tpu_enable_latency_hiding_scheduler", False, _ORDER),
    ("no autotuning", "gpu", "xla_gpu_autotune_level", 0, ("workspace",)),
)


@dataclass(frozen=True)
class Trial:
    name: str
    setting: str
    causes: tuple[str, ...]
    dump: Callable[[str], None]


def planned_trials(
    subject: Subject, backend: str | None, parameters: Sequence[tuple[tuple[int, ...], bool]]
) -> Iterator[Trial]:
    """`parameters` gives the dimensions of each of the module's arguments, and whether to donate it."""
    yield Trial("donation", "donate_argnums", ("missing_donation",), functools.partial(_donating, subject, parameters))
    for name, wanted, option, value, causes in _OPTIONS:
        if wanted in (None, backend):
            setting = f"--{option}={str(value).lower() if isinstance(value, bool) else value}"
            yield Trial(name, setting, causes, functools.partial(subject.dump, options={option: value}))


def _donating(subject: Any, parameters: Sequence[tuple[tuple[int, ...], bool]], directory: str) -> None:
    if subject.framework != JAX or not callable(getattr(subject, "function", None)):
        raise HloscopeError("only a JAX function's arguments can be donated from outside")
    if not any(donate for _, donate in parameters):
        raise HloscopeError("no output has the shape of an argument")
    import jax

    from hloscope.capture.jax_function import JaxSubject

    leaves, structure = jax.tree_util.tree_flatten((subject.args, dict(subject.kwargs)))
    positions = [at for at, leaf in enumerate(leaves) if hasattr(leaf, "shape") and hasattr(leaf, "dtype")]
    # The module has the arrays in order, less those that are unused and with scalars and constants added.
    donated, following = [], 0
    for dimensions, donate in parameters:
        match = next((n for n in range(following, len(positions)) if leaves[positions[n]].shape == dimensions), None)
        if match is not None and dimensions:
            donated += [match] * donate
            following = match + 1

    def donating(*arrays: Any) -> Any:
        given = dict(zip(positions, arrays, strict=True))
        args, kwargs = jax.tree_util.tree_unflatten(structure, [given.get(at, leaf) for at, leaf in enumerate(leaves)])
        return subject.function(*args, **kwargs)

    JaxSubject(jax.jit(donating, donate_argnums=donated), tuple(leaves[at] for at in positions), {}).dump(directory)
