"""The environment variables that make a command dump, run eagerly, or see a smaller card."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping

from hloscope.capture.agent import gpu
from hloscope.capture.agent.process import SETTINGS, dump_flag
from hloscope.model.errors import HloscopeError
from hloscope.model.names import JAX

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
# --xla_dump_to="/a b" --xla_gpu_autotune_level=0
_FLAG = re.compile(r"""\s*(-[^\s=]*)(?:=(?:"(?:[^"\\]|\\.)*"|'[^']*'|\S*))?""")
# These would move the dump, or leave it without the files that are read.
_OVERRIDDEN = {
    "--xla_dump_to",
    "--xla_dump_hlo_as_text",
    "--xla_enable_dumping",
    "--xla_dump_buffer_assignment_analysis",
    "--xla_dump_hlo_to_subfolder",
}


def with_flags(users: str, ours: list[str]) -> str:
    """An unknown flag kills the process, so `ours` must be flags that every supported version knows."""
    if users.strip() and not users.lstrip().startswith("-"):
        try:
            with open(users.strip(), encoding="utf-8") as stream:
                users = stream.read()
        except (OSError, UnicodeError) as error:
            raise HloscopeError(
                f"XLA_FLAGS does not start with '-', so XLA takes it for a file, which cannot be read ({error}). "
                "Correct or unset XLA_FLAGS."
            ) from None
    replaced = _OVERRIDDEN | {flag.partition("=")[0] for flag in ours}
    kept, position = [], 0
    while found := _FLAG.match(users, position):
        kept += [found[0].strip()] * (found[1] not in replaced)
        position = found.end()
    # XLA ignores everything from the first word that is no flag, so that must come last.
    return " ".join([*kept, *ours, users[position:].strip()]).strip()


def dump_environment(
    base: Mapping[str, str], folder: str, *, module_re: str | None = None, limit_bytes: int | None = None
) -> dict[str, str]:
    """Only the variables that change."""
    ours = [dump_flag(folder), "--xla_dump_hlo_as_text"]
    if module_re:
        ours.append(dump_flag(module_re).replace("--xla_dump_to", "--xla_dump_hlo_module_re", 1))
    changes = {"XLA_FLAGS": with_flags(base.get("XLA_FLAGS", ""), ours), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    if "tf_xla_persistent_cache" in base.get("TF_XLA_FLAGS", ""):
        changes["TF_XLA_FLAGS"] = with_flags(base["TF_XLA_FLAGS"], ["--tf_xla_persistent_cache_directory="])
    return changes | _agent(base, {"mode": "dump", "folder": folder}, limit_bytes)


def measuring_environment(
    base: Mapping[str, str],
    folder: str,
    mode: str,
    *,
    framework: str,
    function: str,
    steps: int,
    limit_bytes: int | None,
) -> dict[str, str]:
    """`mode` is "eager", or "graph" for TensorFlow without XLA."""
    changes = {"XLA_FLAGS": with_flags(base.get("XLA_FLAGS", ""), [])}
    changes |= {"JAX_DISABLE_JIT": "1"} if framework == JAX else {"TF_CPU_ALLOCATOR_USE_BFC": "true"}
    settings = {"mode": mode, "folder": folder, "framework": framework, "function": function, "steps": steps}
    return changes | _agent(base, settings, limit_bytes)


def _agent(base: Mapping[str, str], settings: Mapping[str, object], limit_bytes: int | None) -> dict[str, str]:
    changes = {
        SETTINGS: json.dumps({**settings, "limit_bytes": limit_bytes}),
        "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, base.get("PYTHONPATH")])),
    }
    if limit_bytes is None:
        return changes
    card = gpu.card()
    if card is None:
        return changes | {
            "TF_CPU_ALLOCATOR_USE_BFC": "true",
            "TF_CPU_BFC_MEM_LIMIT_IN_MB": str(max(limit_bytes >> 20, 1)),
        }
    if limit_bytes > card["total_bytes"]:
        raise HloscopeError(f"--memory-limit is more than the {card['name']} has. It can only imitate a smaller card.")
    # JAX refuses to start if both names are set.
    name = "XLA_CLIENT_MEM_FRACTION" if "XLA_CLIENT_MEM_FRACTION" in base else "XLA_PYTHON_CLIENT_MEM_FRACTION"
    return changes | {name: f"{limit_bytes / card['total_bytes']:.6f}"}
