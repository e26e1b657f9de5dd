"""The remedy for a failure: for the memory that ran out, the part of the plan that is large, and the reader's tools."""

from __future__ import annotations

from hloscope.analysis.failures.verdict import BEYOND_ANY_DEVICE_BYTES
from hloscope.frameworks.pool import Pool
from hloscope.model.log import Incident
from hloscope.model.units import format_bytes

_PARTS = {
    "parameter": "arguments",
    "output": "results",
    "temp": "temporaries",
    "constant": "constants",
    "tensor_core": "TensorCore",
    "sparse_core": "SparseCore",
}
_MOST = 0.5
"""One buffer that takes this share of the plan is the thing to shrink."""
_WORTH_SHRINKING = 0.1
"""A program that takes this share of a full pool could still be made to fit."""
_WORTH_DONATING = 0.2
"""Donation is advised only if it could save this share of the plan."""

_SHRINK = {
    "parameter": (
        "Arguments take the most, so recomputing will not help: shard them over more devices, or keep them in a "
        "smaller type. If they are data, pass less at a time."
    ),
    "output": "Results take the most: return less, compute them in pieces, or shard them over more devices.",
    "temp": (
        "Temporaries take the most: use a smaller batch or shorter inputs, recompute activations in the backward "
        "pass, or compute the largest intermediates in chunks."
    ),
    "constant": "Constants take the most: pass the large arrays that the function captures as arguments.",
    "tensor_core": "The TensorCore takes the most: use a smaller batch, recompute activations, or shard further.",
    "sparse_core": (
        "The SparseCore takes the most: check that the embedding tables are sharded over all chips, and lower "
        "max_ids_per_partition and max_unique_ids_per_partition."
    ),
}
_DONATE = (
    "Arguments and results are held side by side. If results replace arguments, donate those{how}; otherwise shard "
    "both over more devices, or use a smaller type."
)
_NO_SPLIT = (
    "Make the program need less: use a smaller batch or shorter inputs, or shard it over more devices. The size in "
    "the error may be one array, or all of the program's temporaries together."
)
_ABSURD = (
    "The size itself is the finding, and no setting will make it fit. Look for a shape that was not meant: a "
    "broadcast such as (n,) with (n, 1), a matrix of all pairs, or an array that should be sharded. If it is meant, "
    "compute it in chunks."
)
_ONE_TENSOR = (
    "Make that one array smaller: use a smaller batch, compute it in chunks, or shard it. Check the shapes for an "
    "unintended broadcast."
)
_SMALLER_BLOCKS = "Use smaller blocks in the kernel (in Pallas, its BlockSpecs and scratch shapes)."
_ON_CHIP = {
    "vmem": f"{_SMALLER_BLOCKS} Each window is held twice, so that loading overlaps computing.",
    "smem": "Use fewer or smaller scalar operands, such as prefetched index tables, or fewer arguments.",
    "shared memory": f"{_SMALLER_BLOCKS} Fewer pipeline stages also need less.",
}
_RAISE_SCOPED = (
    " Or raise the scoped limit, up to the chip's VMEM: vmem_limit_bytes in the kernel's compiler parameters, or "
    "LIBTPU_INIT_ARGS=--xla_tpu_scoped_vmem_limit_kib={kib} or more."
)
_PINNED = (
    "Raise the limit on pinned host memory, {variable}, if the host and the job's own limit have the room. Otherwise "
    "offload less, or move arrays to the host in pieces."
)
_PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB (64 by default)"
_PINNED_LIMITS = {
    "tensorflow": "TF_GPU_HOST_MEM_LIMIT_IN_MB",
    "": f"{_PINNED_LIMIT} or TensorFlow's TF_GPU_HOST_MEM_LIMIT_IN_MB",
}
_OFFLOADED = "Offload less to the host, or spread the program over more hosts."
_HOST = (
    "Work on smaller arrays or in pieces, or give the job more RAM: a container or a scheduler may allow less than the "
    "machine has. If this was meant to run on an accelerator, check that one was found."
)
_SHARED_CARD = (
    "See with nvidia-smi what else is on the card, such as an earlier run or a second framework. To leave room for it "
    "and for the driver, lower {fraction}."
)
_FRACTIONS = {
    "elixir": "memory_fraction in EXLA's client configuration",
    "julia": "XLA_REACTANT_GPU_MEM_FRACTION",
    "torch": "PJRT_ALLOCATOR_FRACTION",
    "tensorflow": "the memory_limit of the logical device",
}
_UNIFIED = (
    "With TF_FORCE_UNIFIED_MEMORY=true and {fraction} above 1, unified memory lets a GPU spill into the host's RAM, at "
    "a cost in speed."
)
_TO_HOST = {
    "elixir": "Nx.backend_transfer",
    "julia": "Array(x), then GC.gc()",
    "torch": ".cpu()",
    "jax": "jax.device_get",
    "tensorflow": ".numpy()",
}
_HOST_COPY = (
    "Keep the data on the host, and copy a batch at a time. Keras's fit and predict may copy a whole NumPy array, "
    'whatever the batch_size: pass a tf.data.Dataset that is made under `with tf.device("CPU"):`, or a generator.'
)
_FFT = "Transform fewer or shorter signals in one call, such as by a loop over the batch."
_FFT_LIMIT = " Outside jit_compile, TF_CUFFT_WORKSPACE_LIMIT_IN_MB raises TensorFlow's limit."
_UNLISTED = (
    "If the size is near the memory's whole capacity, make the program or its batch smaller. If it is far below, find "
    "what else holds the memory."
)
_FLAGS = "run it again with {logging}XLA_FLAGS=--xla_dump_to=DIR, then `hloscope oom LOG --dump DIR`"
_RUN = "put `{logging}hloscope run --` before your Python command"


def split_of(incident: Incident) -> str:
    """Returns a sentence with the parts of the plan that the log gives, if it gives two or more."""
    parts = _parts(incident)
    if len(parts) < 2:
        return ""
    listed = ", ".join(f"{_PARTS[name]} {format_bytes(size)}" for name, size in parts.items())
    donated = _donated_bytes(incident)
    shared = f"; results share {format_bytes(donated)} with arguments" if donated else ""
    return f"The log's split: {listed}{shared}."


def _parts(incident: Incident) -> dict[str, int]:
    """Returns the parts of the plan that the log states, largest first."""
    given = {name: incident.sizes[name] for name in _PARTS if name in incident.sizes}
    return dict(sorted(given.items(), key=lambda part: -part[1]))


def _donated_bytes(incident: Incident) -> int:
    """A GPU's statistics count a donated argument twice, so its parts exceed its total by more than their rounding."""
    sizes = incident.sizes
    if "tpu_compile" in incident.marks or "total" not in sizes:
        return sizes.get("donated", 0)
    excess = sum(_parts(incident).values()) - sizes["total"]
    return excess if excess > sizes["total"] / 100 else 0


def remedy_for(verdict: str, incident: Incident, pool: Pool) -> str:
    marks = incident.marks
    if "unlisted" in marks:
        plan = f" If XLA compiled the program, then to see its plan, {_how_to_dump(incident)}."
        return _UNLISTED + (plan if incident.space == "device" else "")
    if "scratch_limit" in incident.sizes:
        return _FFT + (_FFT_LIMIT if incident.client in ("", "tensorflow") else "")
    own = _HOST_COPY if "host_copy" in marks else _FFT if "fft" in marks else ""
    if not own:
        return _by_verdict(verdict, incident, pool)
    if verdict == "unknown":
        return f"{own} If it is small already, other arrays fill the device. {_by_verdict(verdict, incident, pool)}"
    return own if verdict in ("single_tensor", "program_too_large") else _by_verdict(verdict, incident, pool)


def _by_verdict(verdict: str, incident: Incident, pool: Pool) -> str:
    if incident.space == "vmem":
        return _on_chip(incident)
    if incident.space == "host":
        return _on_host(incident)
    fraction = _FRACTIONS.get(incident.client) or pool.fraction_advice()
    if verdict == "program_too_large":
        return _too_large(incident, pool)
    return {
        "single_tensor": _ABSURD if incident.needed_bytes > BEYOND_ANY_DEVICE_BYTES else _ONE_TENSOR,
        "device_already_full": _already_full(incident, fraction),
        "fragmentation": _fragmented(incident, pool),
        "autotuning": (
            "Set XLA_FLAGS=--xla_gpu_autotune_level=0, which skips the trial runs. The program itself may still be "
            f"too large. With that flag it compiles, so to find out, {_how_to_dump(incident)}."
        ),
        "outside_pool": _outside_pool(incident, fraction),
        "unknown": _unknown(incident, fraction, pool),
    }[verdict]


def _is_tpu(incident: Incident) -> bool:
    return bool(incident.marks & {"tpu_compile", "tpu_run"})


def _how_to_dump(incident: Incident, logging: str = "") -> str:
    ways = {"jax": _RUN, "tensorflow": _RUN, "": f"{_RUN}, or {_FLAGS}"}
    return ways.get(incident.client, _FLAGS).format(logging=logging)


def _on_chip(incident: Incident) -> str:
    advice = _ON_CHIP.get(incident.memory_space, _SMALLER_BLOCKS)
    if "scoped" in incident.marks:
        advice += _RAISE_SCOPED.format(kib=-(-(incident.needed_bytes + incident.rounding_bytes) // 1024))
    return (
        f"{advice} If the kernel is XLA's own, change the op's shapes. More of the device's main memory would not help."
    )


def _on_host(incident: Incident) -> str:
    if _is_tpu(incident):
        return _OFFLOADED
    if incident.needed_bytes > BEYOND_ANY_DEVICE_BYTES:
        return _ABSURD
    if "pinned" in incident.marks:
        return _PINNED.format(variable=_PINNED_LIMITS.get(incident.client, _PINNED_LIMIT))
    return _HOST


def _too_large(incident: Incident, pool: Pool) -> str:
    names_cause = f"To see the cause, {_how_to_dump(incident)}."
    if (incident.requested_bytes or 0) > BEYOND_ANY_DEVICE_BYTES and "sparse_core" not in incident.sizes:
        return f"{_ABSURD} {names_cause}"
    if incident.client == "alphafold":  # its users choose the input, not the program
        advice = "Memory grows with the square of the sequence's length, so fold a shorter one, or use a larger card."
    else:
        advice = _what_to_shrink(incident)
    return " ".join(filter(None, (advice, _more_room(incident, pool), names_cause)))


def _what_to_shrink(incident: Incident) -> str:
    parts, need = _parts(incident), incident.needed_bytes
    largest = max(incident.buffers, key=lambda buffer: buffer.bytes, default=None)
    if largest and largest.bytes >= _MOST * need:
        return f"One buffer, {largest.shape or 'the first listed'}, takes {format_bytes(largest.bytes)}. {_ONE_TENSOR}"
    # Where the statistics are cut, a part that is missing may be the largest.
    if not parts or sum(parts.values()) < _MOST * need or ("cut" in incident.marks and "temp" not in parts):
        return _NO_SPLIT
    most = next(iter(parts))
    donatable = min(parts.get("parameter", 0), parts.get("output", 0)) - _donated_bytes(incident)
    if most in ("parameter", "output") and donatable >= _WORTH_DONATING * incident.needed_bytes:
        return _DONATE.format(how=" (donate_argnums in JAX)" if incident.client in ("", "jax") else "")
    return _SHRINK[most]


def _more_room(incident: Incident, pool: Pool) -> str:
    if _is_tpu(incident) or incident.client in ("tensorflow", "torch"):
        return ""
    if "unified" in incident.marks:
        return "Unified memory is on already, and the host had too little RAM for it."
    if own := _FRACTIONS.get(incident.client):
        return f"If the card has room beyond the pool, raise {own}. {_UNIFIED.format(fraction='that')}"
    unified = _UNIFIED.format(fraction=pool.variable if pool.takes_whole_card else "a fraction")
    return f"{_larger_pool(pool)} {unified}"


def _larger_pool(pool: Pool) -> str:
    """Where the pool grows by itself, setting any fraction below 1 would lower its limit."""
    fraction = pool.fraction_advice()
    if pool.takes_whole_card:
        return "The pool may already take the whole card."
    if pool.can_grow is False or pool.obstacles_to_growth:
        return f"If the card has room beyond the pool, raise {fraction}."
    if pool.can_grow and pool.settings is not None:
        return f"Remove {fraction}, which caps a pool that could otherwise grow to the whole card."
    if pool.can_grow:
        return f"Leave {fraction} unset under either of its names, so that the pool may grow to the whole card."
    return (
        f"From JAX 0.12.1, leave {fraction} unset, so that the pool may grow to the whole card. Before 0.12.1, raise "
        "it if the card has room beyond the pool."
    )


def _already_full(incident: Incident, fraction: str) -> str:
    if "unified" in incident.marks:
        return f"Give the job more RAM, or lower {fraction} to what the card and the host have together."
    if incident.marks & {"refused", "after_refusal"} and "in_use" not in incident.sizes:
        return _SHARED_CARD.format(fraction=fraction)
    to_host = _TO_HOST.get(incident.client, "jax.device_get or .numpy()")
    other = "a cache" if _is_tpu(incident) else "another process on the card"
    is_large = incident.needed_bytes >= _WORTH_SHRINKING * incident.sizes.get("limit", float("inf"))
    opening = (
        "A smaller program may fit what is left. Or find" if is_large else "Changing this program will not help. Find"
    )
    return (
        f"{opening} what keeps the other arrays alive: a list of past results (move "
        f"them to the host with {to_host}), a second copy of the model, or {other}. If all of them are needed, keep "
        "them in a smaller type or shard them."
        + (" `hloscope run -- COMMAND` lists them by variable." if incident.client in ("", "jax", "tensorflow") else "")
    )


def _fragmented(incident: Incident, pool: Pool) -> str:
    advice = "Keep shapes the same from call to call, and make the large arrays first."
    if _is_tpu(incident):
        return advice
    # The asynchronous allocator does not grow, so it would lower the limit of a pool that does.
    for_jax = "XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async"
    if pool.can_grow is None:
        for_jax += " (only before JAX 0.12.1; from then on it lowers the limit)"
    elif pool.can_grow and not pool.obstacles_to_growth:
        for_jax = ""
    for_tensorflow = "TF_GPU_ALLOCATOR=cuda_malloc_async"
    allocator = {
        "jax": for_jax,
        "alphafold": for_jax,
        "tensorflow": for_tensorflow,
        "": for_jax and f"{for_jax} in JAX, or {for_tensorflow} in TensorFlow",
    }.get(incident.client)
    return f"{advice} Let the pool be preallocated{f', or try {allocator}' if allocator else ''}."


def _outside_pool(incident: Incident, fraction: str) -> str:
    setting = (
        f"Lower {fraction}." if incident.client else f"In TensorFlow, set a memory_limit. In JAX, lower {fraction}."
    )
    return f"Make the pool smaller, not larger, so that the driver and the libraries have room. {setting}"


def _unknown(incident: Incident, fraction: str, pool: Pool) -> str:
    collect = f"To collect the plan and the allocator's state, {_how_to_dump(incident, 'TF_CPP_MIN_LOG_LEVEL=0 ')}."
    if _is_tpu(incident):
        return f"Free arrays that are done with, or use a smaller batch. To see the plan, {_how_to_dump(incident)}."
    if "refused" in incident.marks:
        return f"{_SHARED_CARD.format(fraction=fraction)} {collect}"
    if incident.client == "alphafold":
        return f"{_more_room(incident, pool)} {collect}"
    return collect
