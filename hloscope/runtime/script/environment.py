"""The environment variables that make a command dump, run eagerly, or see a smaller card."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

import hloscope
from hloscope.dumps.record import Json
from hloscope.frameworks.base import JAX
from hloscope.frameworks.pool import FRACTION, OLD_FRACTION, Pool
from hloscope.model.errors import HloscopeError
from hloscope.model.script import ScriptOptions
from hloscope.model.targets import Target
from hloscope.runtime.agent import flags, gpu
from hloscope.runtime.agent.process import SETTINGS
from hloscope.runtime.targets import tpu

_STARTUP = str(Path(__file__).resolve().parents[1] / "startup")


def dropped_flags_note(base: Mapping[str, str]) -> str | None:
    with _readable_flags():
        dropped = sorted(flags.LIMITING.intersection(flags.names_in(base, "XLA_FLAGS")))
    if not dropped:
        return None
    return f"left out of XLA_FLAGS, so that the dump is whole: {', '.join(dropped)}. To dump less, use --module."


def pool_here() -> Pool:
    """The pool that a program would get if it were started from this process."""
    with _readable_flags():
        return Pool(_installed_jaxlib(), flags.pool_settings(os.environ))


def dump_environment(
    base: Mapping[str, str],
    folder: str,
    *,
    module_re: str | None = None,
    limit_bytes: int | None = None,
    steps: int = 0,
    script: Json | None = None,
) -> dict[str, str]:
    """Only the variables that change. With `steps`, a process ends after so many training steps."""
    with _readable_flags():
        changes = flags.for_dumping(base, folder, module_re) | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    settings = {"mode": "dump", "folder": folder, "module_re": module_re, "steps": steps, "script": script}
    return changes | _agent(base, settings, limit_bytes)


def script_settings(options: ScriptOptions | None, target: Target | None, scratch: str | None) -> Json | None:
    """Gives what the agent needs for --shrink, --plan and --dry-run. Files from before this moment are the user's."""
    if options is None:
        return None
    name = target and (os.path.abspath(target.name) if os.path.isfile(target.name) else target.name)
    known = {"options": asdict(options), "target": name, "scratch": scratch}
    return {**known, "started_ns": time.time_ns(), "version": hloscope.__version__}


def on_cpu_for(target: Target | None) -> dict[str, str]:
    """The variables that keep a command off any real accelerator, with as many CPU devices as the target has."""
    changes = {**tpu.ENVIRONMENT, "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    if target:  # this overrides XLA's flag for the host's devices, which would not change the number of real cards
        changes["JAX_NUM_CPU_DEVICES"] = str(target.count)
    return changes


def measuring_environment(
    base: Mapping[str, str],
    folder: str,
    mode: str,
    *,
    framework: str,
    function: str,
    steps: int,
    limit_bytes: int | None,
    script: Json | None = None,
) -> dict[str, str]:
    """`mode` is "eager", or "graph" for TensorFlow without XLA."""
    with _readable_flags():
        changes = flags.for_measuring(base)
    changes |= {"JAX_DISABLE_JIT": "1"} if framework == JAX else {"TF_CPU_ALLOCATOR_USE_BFC": "true"}
    settings = {"mode": mode, "folder": folder, "framework": framework, "function": function, "steps": steps}
    return changes | _agent(base, {**settings, "script": script}, limit_bytes)


@contextlib.contextmanager
def _readable_flags() -> Iterator[None]:
    """The agent's code cannot import hloscope's errors."""
    try:
        yield
    except flags.UnreadableFlagsError as error:
        raise HloscopeError(str(error)) from None


def _agent(base: Mapping[str, str], settings: Mapping[str, object], limit_bytes: int | None) -> dict[str, str]:
    changes = {"PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, base.get("PYTHONPATH")]))}
    fraction = None if limit_bytes is None else _share_of_card(limit_bytes)
    if fraction is not None:
        changes |= _fraction_variables(base, fraction)
    elif limit_bytes is not None:
        changes |= {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_CPU_BFC_MEM_LIMIT_IN_MB": str(max(limit_bytes >> 20, 1))}
    return changes | {SETTINGS: json.dumps({**settings, "limit_bytes": limit_bytes, "memory_fraction": fraction})}


def _share_of_card(limit_bytes: int) -> float | None:
    card = gpu.card()
    if card is None:
        return None
    if limit_bytes > card["total_bytes"]:
        raise HloscopeError(f"--memory-limit is more than the {card['name']} has. It can only imitate a smaller card.")
    return float(limit_bytes / card["total_bytes"])


def _fraction_variables(base: Mapping[str, str], fraction: float) -> dict[str, str]:
    """For a process that the agent does not reach. The user's own name is kept, and JAX takes "" for unset."""
    users = [name for name in (FRACTION, OLD_FRACTION) if base.get(name)]
    name = users[0] if users else Pool(_installed_jaxlib()).variable or OLD_FRACTION
    return dict.fromkeys(users, "") | {name: f"{fraction:.6f}"}


def _installed_jaxlib() -> str | None:
    from importlib import metadata

    try:
        return metadata.version("jaxlib")
    except metadata.PackageNotFoundError:
        return None
