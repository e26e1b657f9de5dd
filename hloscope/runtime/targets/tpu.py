"""Compile-only devices of a TPU slice that is not at hand. libtpu holds the compiler, and needs no chip for it."""

from __future__ import annotations

import functools
import os
from typing import Any

from hloscope.model.errors import HloscopeError
from hloscope.model.targets import Target

# libtpu reads these once, when it loads.
_LIBTPU_VARIABLES = {
    "TPU_SKIP_MDS_QUERY": "1",  # Otherwise it asks Google Cloud's metadata server what machine this is.
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # Otherwise it takes a lock that shuts other processes out of the TPU.
    "TPU_LOG_DIR": "disabled",  # Otherwise it leaves files in /tmp/tpu_logs.
    # Without the server's answers it prints errors. Neither value changes what it compiles for.
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
# A new process gets these. Unless told otherwise, JAX starts a TPU back end wherever libtpu is installed.
ENVIRONMENT = {**_LIBTPU_VARIABLES, "JAX_PLATFORMS": "cpu"}

_POD_DEVICES = {"v4": 4096, "v5e": 256, "v5p": 8960, "v6e": 256, "tpu7x": 18432}
_HOST_SHAPE = (2, 2, 1)


def devices_of(target: Target) -> list[Any]:
    """Returns the JAX devices of the target. They can be compiled for, and cannot run anything."""
    generation = target.spec.partition(":")[0]
    if target.count > _POD_DEVICES[generation]:
        raise HloscopeError(
            f"{target.name} has no topology: a whole TPU {generation} pod has {_POD_DEVICES[generation]:,} chips. "
            "Plan for one slice of the job."
        )
    os.environ.update(_LIBTPU_VARIABLES)
    try:
        return list(_chips(target.spec)[: target.count])  # the smallest slice of TPU7x has two
    except (ImportError, RuntimeError) as error:
        raise HloscopeError(
            f"Planning for {target.name} needs JAX and the libtpu that matches it, on x86-64 Linux. "
            f'Install them with: pip install ".[tpu]". Loading them failed with: {error}'
        ) from error


@functools.cache  # JAX makes new devices on each call, and refuses a program that mixes those of two calls.
def _chips(topology: str) -> tuple[Any, ...]:
    from jax.experimental import topologies

    generation, _, shape = topology.partition(":")
    sides = [*map(int, shape.split("x")), 1]
    description = topologies.get_topology_desc(
        topology,
        "tpu",
        # libtpu refuses a slice that is smaller than its host.
        chips_per_host_bounds=tuple(map(min, sides, _HOST_SHAPE)),
        # Cloud TPUs join a v4 chip's two cores into one device. libtpu's default for v4 makes two devices of them.
        chip_config_name="megacore" if generation == "v4" else "default",
    )
    return tuple(description.devices)
