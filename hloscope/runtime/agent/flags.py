"""Edits XLA_FLAGS and TF_XLA_FLAGS: once before the command starts, and again in case the script assigns them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

# --xla_dump_to="/a b" --xla_gpu_autotune_level=0
_FLAG = re.compile(r"""\s*(-[^\s=]*)(?:=(?:"(?:[^"\\]|\\.)*"|'[^']*'|\S*))?""")
LIMITING = frozenset(
    {
        "--xla_dump_buffer_assignment_analysis",
        "--xla_dump_disable_metadata",
        "--xla_dump_hlo_as_long_text",
        "--xla_dump_hlo_module_re",
        "--xla_dump_hlo_to_subfolder",
        "--xla_dump_hlo_unoptimized_snapshots",
        "--xla_dump_max_hlo_modules",
        "--xla_enable_dumping",
        "--xla_gpu_dump_hlo_unoptimized_snapshots",
    }
)
"""These flags can leave a dump without some modules, without files that are read, or without source lines."""
POOL_POLICY = "--xla_gpu_memory_fraction_policy"
_POOL_FLAGS = (
    POOL_POLICY,
    "--xla_gpu_enable_allocator_spatial_partitioning",
    "--xla_gpu_enable_nccl_user_buffers_in_default_space",
)
_POOL_VARIABLES = (
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "TF_FORCE_UNIFIED_MEMORY",
)


class UnreadableFlagsError(Exception):
    pass


def flag(name: str, value: str) -> str:
    """XLA knows a quote only right after "=", and stops reading at an unquoted space."""
    if re.fullmatch(r"[\w/.+:@-]+", value):
        return f"{name}={value}"
    return name + '="' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'


def names_in(environment: Mapping[str, str], variable: str) -> list[str]:
    return [found[1] for found in _split(environment, variable)[0]]


def pool_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables and the XLA flags that size JAX's pool, where they are set.

    A flag with no value is "true".
    """
    given = (found[0].strip().partition("=") for found in _split(environment, "XLA_FLAGS")[0])
    flags = {name: value.strip("\"'") if equals else "true" for name, equals, value in given if name in _POOL_FLAGS}
    return {**{name: environment[name] for name in _POOL_VARIABLES if environment.get(name)}, **flags}


def with_flags(
    environment: Mapping[str, str], variable: str, ours: Sequence[str], without: Collection[str] = ()
) -> str:
    """An unknown flag kills the process, so `ours` must be flags that every supported version knows."""
    users, rest = _split(environment, variable)
    replaced = {*without, *(own.partition("=")[0] for own in ours)}
    kept = [found[0].strip() for found in users if found[1] not in replaced]
    return " ".join([*kept, *ours, rest]).strip()


def for_dumping(environment: Mapping[str, str], folder: str, module_re: str | None) -> dict[str, str]:
    ours = [flag("--xla_dump_to", folder), "--xla_dump_hlo_as_text"]
    if module_re:
        ours.append(flag("--xla_dump_hlo_module_re", module_re))
    changes = {"XLA_FLAGS": with_flags(environment, "XLA_FLAGS", ours, LIMITING)}
    if "--tf_xla_persistent_cache_directory" in names_in(environment, "TF_XLA_FLAGS"):
        changes["TF_XLA_FLAGS"] = with_flags(environment, "TF_XLA_FLAGS", ["--tf_xla_persistent_cache_directory="])
    return changes


def for_measuring(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the flags for a run that is measured, which dumps nothing.

    Autoclustering is turned off, since it would bring XLA back into graph mode. That flag overrules `set_jit`.
    """
    dumping = [name for name in names_in(environment, "XLA_FLAGS") if name.startswith("--xla_dump_")]
    return {
        "XLA_FLAGS": with_flags(environment, "XLA_FLAGS", [], dumping),
        "TF_XLA_FLAGS": with_flags(environment, "TF_XLA_FLAGS", ["--tf_xla_auto_jit=-1"]),
    }


def _split(environment: Mapping[str, str], variable: str) -> tuple[list[re.Match[str]], str]:
    """Returns the flags, and then everything from the first word that is no flag, which XLA ignores."""
    text = environment.get(variable, "").strip()
    if text and not text.startswith("-"):
        try:
            with open(text, encoding="utf-8") as stream:
                text = stream.read()
        except (OSError, UnicodeError) as error:
            raise UnreadableFlagsError(
                f"{variable} does not start with '-', so XLA takes it for a file, which cannot be read ({error}). "
                f"Correct or unset {variable}."
            ) from None
    flags, position = [], 0
    while found := _FLAG.match(text, position):
        flags.append(found)
        position = found.end()
    return flags, text[position:].strip()
