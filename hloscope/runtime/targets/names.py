"""From a name such as "h100x8" to what a compiler needs to know of that device. It imports no framework."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from hloscope.frameworks.pool import Pool
from hloscope.model.devices import DEVICES, OTHER_NAMES, Device, choices, find_device
from hloscope.model.errors import HloscopeError
from hloscope.model.record import Record
from hloscope.model.targets import Target
from hloscope.parse.target import gpu_spec_fields, parse_device, parse_target
from hloscope.runtime.script.environment import pool_here
from hloscope.runtime.targets.gpu_spec import fields_of, spec_text

_NAME = re.compile(r"(?P<device>tpu-.+?|.+?)(?:(?:x|(?<=[4ep])-|(?<=7x)-)(?P<count>\d{1,9}))?")
_LONGEST_SPEC = 100_000
"""No more characters of a spec are read. A real one has about 5,000."""
_MOST_DEVICES = 16384
"""The largest TPU pod has fewer devices than this, so a count above it is a slip."""


def target_named(name: str | os.PathLike[str]) -> Target:
    """`name` is a device of the table, with or without a count, or the path of a dump's gpu_target_config.pbtxt."""
    text = os.fspath(name)
    parts = _NAME.fullmatch(text.strip().lower())
    devices = {device.name: device for device in DEVICES if device.memory_bytes}
    devices |= {other: devices[plain] for other, plain in OTHER_NAMES.items()}
    if parts and parts["device"] in devices:
        return _from_table(text, devices[parts["device"]], parts["count"])
    if os.path.isfile(text):
        return _from_file(text)
    raise HloscopeError(
        f"{text!r} is no known target or file. {choices(parts['device'] if parts else text, sorted(devices))} "
        "Add a count as in h100x8 or tpu-v5e-8, or give the path of a GPU dump's gpu_target_config.pbtxt."
    )


def _from_table(name: str, device: Device, digits: str | None) -> Target:
    count, memory_bytes = int(digits or 1), device.memory_bytes or 0
    if not 1 <= count <= _MOST_DEVICES:
        raise HloscopeError(f"The count in {name!r} must be from 1 to {_MOST_DEVICES:,}.")
    if device.chip is None:
        return Target(name, "tpu", count, tpu_topology(device, count), memory_bytes, device, has_count=bool(digits))
    pool_bytes = pool_here().limit_bytes(memory_bytes)
    spec = spec_text(fields_of(device, device.chip), device.chip.description, pool_bytes)
    return Target(name, "gpu", count, spec, pool_bytes, device, has_count=bool(digits), card_bytes=memory_bytes)


def _from_file(path: str) -> Target:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_LONGEST_SPEC)
    fields, (description, memory_bytes) = gpu_spec_fields(text), parse_target(text)
    if not (memory_bytes and "major" in fields and "core_count" in fields):
        raise HloscopeError(
            f"{path} does not describe an NVIDIA GPU. Give the gpu_target_config.pbtxt of a dump that was made on one."
        )
    pool_bytes = pool_here().limit_bytes(memory_bytes)
    spec = spec_text(fields, description or "", pool_bytes)
    device = parse_device(text) if find_device(description or "") else None  # a slice may bear its card's name
    return Target(path, "gpu", 1, spec, pool_bytes, device, has_count=False, card_bytes=memory_bytes)


def as_run(target: Target, record: Record) -> Target:
    """Returns the target, with the pool of the JAX version and the settings that a capture recorded.

    Settings in this process's environment come first, so that a user can ask what another fraction would do.
    """
    if target.card_bytes is None or "jax" not in record.versions:
        return target
    pool_bytes = Pool(record.versions["jax"], pool_here().settings or record.pool_settings).limit_bytes(
        target.card_bytes
    )
    spec = spec_text(gpu_spec_fields(target.spec), parse_target(target.spec)[0] or "", pool_bytes)
    return replace(target, spec=spec, pool_bytes=pool_bytes)


def tpu_topology(device: Device, count: int) -> str:
    """Returns the squarest slice of `count` devices. v5e and v6e are joined in two dimensions, others in three."""
    generation = device.name.removeprefix("tpu-")
    if count.bit_count() != 1:
        raise HloscopeError(f"A slice of {device.name} has 1, 2, 4, 8 or another power of two of devices, not {count}.")
    sides = [1, 1] if generation in ("v5e", "v6e") else [1, 1, 1]
    if generation == "7x":  # each chip is two devices
        generation, count = "tpu7x", max(count // 2, 1)
    for doubling in range(count.bit_length() - 1):
        sides[doubling % len(sides)] *= 2
    return f"{generation}:{'x'.join(map(str, sorted(sides) if min(sides) > 1 else sides))}"
