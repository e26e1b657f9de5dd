"""Weighs what a log states about one failure, from the strongest evidence to the weakest."""

from __future__ import annotations

import re

from hloscope.model.log import Incident
from hloscope.model.units import GIB, MIB, format_bytes

_MOST_OF_POOL = 0.5
"""What takes this share of the pool is worth shrinking, whatever else is in use."""
_NEARLY_FULL = 0.95
"""No allocator packs better than this, so what is left above it is no sign of fragmentation."""
_SAME_SIZE = 0.05
"""Two totals this near each other are taken for the same arrays."""
_LARGE_BYTES = GIB
"""Where the pool's size is unknown, less than this is taken to fit any accelerator that is not nearly full."""
_TINY_PLAN_BYTES = 512 * MIB
"""A whole plan of this size fits the smallest card with room to spare."""
_LARGE_PLAN_BYTES = 4 * GIB
"""A plan of this size fills much of a common card, so with no other evidence it is the likely culprit."""
_BEYOND_MOST_DEVICES_BYTES = 80 * GIB
"""One request above this exceeds most cards, and takes most of the pool on the rest."""
BEYOND_ANY_DEVICE_BYTES = 300 * GIB
"""The largest accelerators have a little less memory than this."""
# A TPU's error gives what is free, but not the capacity. A request is too large by itself if it would fill a small
# TPU, and is far from fitting this one.
_SMALL_TPU_BYTES, _FAR_ABOVE_FREE = 16 * GIB, 4
# The compiler's warning does not name its program. It is taken to be about the failed one if the sizes are alike. A
# request can be a small part of the plan, but not much more than all of it.
_MIN_SHARE_OF_WARNED, _MAX_SHARE_OF_WARNED = 0.05, 1.5
# The allocator's bar has a character for each percent of the pool, and "_" is free.
_FULL_FREE_PERCENT = 10
"""Gaps between live arrays leave about this much free in a pool that is full."""
_SMALL_PLAN_TO_REQUEST = 2
"""A plan above this multiple of the request may itself, by its arguments, be what fills the bar."""
# Fragmentation is blamed only if much is free, and in three pieces or more.
_FRAGMENTED_FREE_PERCENT, _FRAGMENTED_FREE_TO_WIDEST = 25, 2.5

_SPACE_NAMES = {"": "memory", "host": "host memory", "hbm": "HBM", "vmem": "VMEM", "smem": "SMEM"}
_TOO_LARGE, _FULL = "program_too_large", "device_already_full"

Verdict = tuple[str, str]
"""A verdict is a name and the evidence for it."""


def verdict_of(incident: Incident) -> Verdict:
    if "unlisted" in incident.marks:
        return "unknown", f'hloscope does not know this wording, so it takes no more from it: "{incident.quote}"'
    verdict, evidence = _weighed(incident)
    if "host_copy" in incident.marks:
        evidence = f"An array that was being copied from the host did not fit on the device. {evidence}"
    elif "fft" in incident.marks and "scratch_limit" not in incident.sizes:
        evidence = f"cuFFT could not get its work area. {evidence}"
    if "last_graph" in incident.marks:
        evidence += " The plan is that of the graph that was compiled last, which is taken to be the one that failed."
    return verdict, evidence


def _weighed(incident: Incident) -> Verdict:
    rules = (_by_compiler, _by_kind_of_error, _by_pool, _by_compiler_warning, _by_bar, _by_refusal, _by_size_alone)
    return next(filter(None, (rule(incident) for rule in rules)), None) or ("unknown", _what_is_known(incident))


def _by_compiler(incident: Incident) -> Verdict | None:
    if not incident.marks & {"tpu_compile", "on_chip"} or "autotuning" in incident.marks:
        return None
    limit = incident.sizes.get("limit")
    space = _SPACE_NAMES.get(incident.memory_space, incident.memory_space)
    scoped = "scoped " if "scoped" in incident.marks else ""
    capacity = f"the {format_bytes(limit)} of {scoped}{space}" if limit else f"all the {scoped}{space}"
    if "estimated" in incident.marks:
        return _TOO_LARGE, f"The compiler gave up early, since by its estimate the plan needs more than {capacity}."
    if "one_allocation" not in incident.marks:
        return _TOO_LARGE, f"The compiler found that the plan needs more than {capacity}."
    what = "A kernel's window" if "window" in incident.marks else "One allocation"
    shape = f", {incident.buffers[0].shape}," if incident.buffers else ""
    return _TOO_LARGE if incident.space == "vmem" else "single_tensor", f"{what}{shape} alone exceeds {capacity}."


def _by_kind_of_error(incident: Incident) -> Verdict | None:
    marks, sizes = incident.marks, incident.sizes
    if "driver" in marks:
        free = f" The card had {format_bytes(sizes['card_free'])} free." if "card_free" in sizes else ""
        return "outside_pool", f"The driver or a library could not get memory of its own, outside XLA's pool.{free}"
    if "autotuning" in marks:
        return "autotuning", "The allocation failed while the compiler was timing kernels, before the program ever ran."
    if "scratch_limit" in sizes:
        limit_text = format_bytes(sizes["scratch_limit"])
        return _TOO_LARGE, f"cuFFT's work area exceeds its own limit of {limit_text}, however much of the card is free."
    requested, limit = incident.requested_bytes or 0, sizes.get("limit")
    is_pool_known = limit and ("in_use" in sizes or incident.bar)
    is_large = (limit and requested >= _MOST_OF_POOL * limit) or (requested >= _LARGE_BYTES and not is_pool_known)
    if "tensor" in marks and is_large:
        tensor = incident.buffers[0]
        return "single_tensor", f"One op's result, {tensor.shape}, takes {format_bytes(tensor.bytes)}."
    if "host_copy" in marks and is_large:
        return "single_tensor", f"It takes {format_bytes(requested)}."
    if "tpu_run" in marks and "free" in sizes:
        return _by_free_tpu_memory(requested, sizes)
    return None


def _by_free_tpu_memory(requested: int, sizes: dict[str, int]) -> Verdict:
    free = format_bytes(sizes["free"])
    if sizes["free"] >= requested:
        return "fragmentation", f"{free} are free, but {_largest_piece(sizes)}."
    if requested >= max(_FAR_ABOVE_FREE * sizes["free"], _SMALL_TPU_BYTES):
        times = requested / max(sizes["free"], 1)
        return _TOO_LARGE, f"This one request is {times:,.0f} times the {free} that are free."
    # Results are allocated one by one, so the request that fails may be a small one after many of the same program.
    added_bytes = sizes.get("output", 0) + sizes.get("temp", 0) - sizes.get("donated", 0)
    if added_bytes >= _LARGE_PLAN_BYTES:
        return _TOO_LARGE, f"The program needs {format_bytes(added_bytes)} beside its arguments, and {free} are left."
    if requested < _LARGE_BYTES:
        return _FULL, f"The request is small, and only {free} are free."
    return "unknown", f"Only {free} are free. The program's own arguments may hold the rest, or other arrays."


def _largest_piece(sizes: dict[str, int]) -> str:
    largest = sizes.get("largest_free")
    return f"the largest piece is {format_bytes(largest)}" if largest else "not in one piece"


def _by_pool(incident: Incident) -> Verdict | None:
    sizes, need = incident.sizes, incident.needed_bytes
    if not (limit := sizes.get("limit")):
        return None
    pool = format_bytes(limit)
    if need > limit:
        at_least = "" if "total" in sizes else "at least "
        return _TOO_LARGE, f"The program needs {at_least}{format_bytes(need)}; the pool has {pool}."
    if _warned_bytes(incident) > limit:
        return _by_compiler_warning(incident)
    in_use = sizes.get("in_use", sizes["pool"] - sizes["free"] if {"pool", "free"} <= sizes.keys() else None)
    if in_use is None or in_use > limit:
        return None
    own = sizes.get("arguments_and_results")
    if own is not None and abs(own - in_use) <= _SAME_SIZE * in_use:
        return _TOO_LARGE, f"The program's own arguments and results, {format_bytes(own)}, fill the pool of {pool}."
    if not (requested := incident.requested_bytes):
        is_full = 100 * (limit - in_use) <= _FULL_FREE_PERCENT * limit and need <= _MOST_OF_POOL * limit
        return (_FULL, _full_pool_evidence(incident, in_use)) if is_full else None
    if (free := _free_bytes(incident, requested, in_use)) is None:
        return None
    if free >= requested and in_use < _NEARLY_FULL * limit:
        taken = format_bytes(free + in_use)
        return "fragmentation", f"{format_bytes(free)} of the pool's {taken} are free, but {_largest_piece(sizes)}."
    if need > max(in_use, _MOST_OF_POOL * limit):
        return _TOO_LARGE, f"It needs {format_bytes(need)} of a pool of {pool}, and {format_bytes(in_use)} are in use."
    return _FULL, _full_pool_evidence(incident, in_use)


def _free_bytes(incident: Incident, requested: int, in_use: int) -> int | None:
    """What a pool has not yet taken from the card is not free: another process may hold it."""
    sizes, limit = incident.sizes, incident.sizes["limit"]
    if "free" in sizes:
        return sizes["free"]
    if "pool" in sizes:
        return (sizes["pool"] if _could_not_grow(incident) else limit) - in_use
    if "may_grow" not in incident.marks or "card" in sizes or limit - in_use < requested:
        return limit - in_use
    by_bar = in_use * 100 // max(100 - incident.bar.count("_"), 1)
    surely_free = min(max(sizes.get("most_in_use", 0), by_bar), limit) - in_use
    return surely_free if surely_free >= requested or in_use >= _NEARLY_FULL * limit else None


def _could_not_grow(incident: Incident) -> bool:
    """Tells whether the pool's limit left room for the request, in which case the driver must have refused it."""
    sizes = incident.sizes
    return "pool" in sizes and sizes["limit"] - sizes["pool"] >= (incident.requested_bytes or sizes["limit"])


def _full_pool_evidence(incident: Incident, in_use: int) -> str:
    sizes = incident.sizes
    holders, whose = ("This process and others", "card") if "card" in sizes else ("Live arrays", "pool")
    whole = format_bytes(sizes["pool" if _could_not_grow(incident) else "limit"])
    evidence = f"{holders} already hold {format_bytes(in_use)} of the {whose}'s {whole}"
    if "total" in sizes:
        evidence += f"; this program needs only {format_bytes(incident.needed_bytes)}"
    if _could_not_grow(incident):
        evidence += (
            f". The pool could not grow towards its limit of {format_bytes(sizes['limit'])}, so something else holds "
            "the rest of the card"
        )
    if incident.holders:
        name = max(incident.holders, key=incident.holders.__getitem__)
        evidence += f". {format_bytes(incident.holders[name])} are earlier results of {name}, which the script keeps"
    return f"{evidence}."


def _warned_bytes(incident: Incident) -> int:
    """Returns what the compiler expected the program to need, or 0 if no warning seems to be about it."""
    warned = incident.sizes.get("reduced_to") or incident.sizes.get("arguments_and_results")
    if not warned or "tensor" in incident.marks or incident.space != "device":
        return 0
    return warned if _MIN_SHARE_OF_WARNED <= incident.needed_bytes / warned <= _MAX_SHARE_OF_WARNED else 0


def _by_compiler_warning(incident: Incident) -> Verdict | None:
    if not (warned := _warned_bytes(incident)):
        return None
    return _TOO_LARGE, f"The compiler had warned that the program needs about {format_bytes(warned)}, above its budget."


def _by_bar(incident: Incident) -> Verdict | None:
    if not incident.bar or incident.needed_bytes > BEYOND_ANY_DEVICE_BYTES:
        return None
    free, widest = incident.bar.count("_"), max(map(len, re.findall("_+", incident.bar)), default=0)
    if widest >= 100 * _MOST_OF_POOL:
        return _TOO_LARGE, f"It exceeds a free stretch of {widest}% of the pool, so other arrays are not the problem."
    if free <= _FULL_FREE_PERCENT and _is_small_beside_pool(incident):
        limit = incident.sizes.get("limit")
        pool = f"the pool, which may take {format_bytes(limit)}," if limit else "the pool"
        return _FULL, f"The allocator's bar shows that {100 - free}% of {pool} was in use before this request."
    if free >= max(_FRAGMENTED_FREE_PERCENT, _FRAGMENTED_FREE_TO_WIDEST * widest):
        return (
            "fragmentation",
            f"The allocator's bar suggests it: {free}% of the pool is free, but at most {widest}% in one piece.",
        )
    return None


def _is_small_beside_pool(incident: Incident) -> bool:
    """A pool that is not preallocated is always nearly full, so its bar does not clear a large program."""
    need, requested = incident.needed_bytes, incident.requested_bytes or 0
    if limit := incident.sizes.get("limit"):
        return need <= _MOST_OF_POOL * limit
    if "total" not in incident.sizes:  # a large request may follow other large ones of the same program
        return need < _LARGE_BYTES
    return need <= min(max(_LARGE_BYTES, _SMALL_PLAN_TO_REQUEST * requested), _BEYOND_MOST_DEVICES_BYTES)


def _by_refusal(incident: Incident) -> Verdict | None:
    marks, need = incident.marks, incident.needed_bytes
    if incident.space != "device" or not marks & {"refused", "after_refusal"}:
        return None
    # A pool asks the driver only for what its limit allows. Without a pool, the request may just be too large.
    is_innocent = need < _LARGE_BYTES if "request" in marks else need <= BEYOND_ANY_DEVICE_BYTES
    if "at_start" in marks:
        return _FULL, "The driver had no room even to start on the card, so something else holds it."
    if not (need and is_innocent):
        return None
    if "unified" in marks:
        return _FULL, "The driver refused unified memory to the pool, so the host's memory is used up as well."
    retried = "" if "request" in marks else " The pool tries again with less, so the run may have gone on."
    return _FULL, f"The driver refused memory to the pool itself, so something else holds the card.{retried}"


def _by_size_alone(incident: Incident) -> Verdict | None:
    sizes, need = incident.sizes, incident.needed_bytes
    if incident.space == "host":
        is_large = need > _BEYOND_MOST_DEVICES_BYTES or sizes.get("total", 0) >= _LARGE_PLAN_BYTES
        return (_TOO_LARGE, f"The program needs at least {format_bytes(need)} on the host.") if is_large else None
    if need > BEYOND_ANY_DEVICE_BYTES:
        return _TOO_LARGE, f"No device has {format_bytes(need)}, so other arrays are not the problem."
    is_tiny = "total" in sizes and need <= _TINY_PLAN_BYTES
    if limit := sizes.get("limit"):
        share = f"{format_bytes(need)} of a pool of {format_bytes(limit)}"
        if need > _MOST_OF_POOL * limit:
            return _TOO_LARGE, f"The program needs {'' if 'total' in sizes else 'at least '}{share}."
        if is_tiny:
            return _FULL, f"The program's whole plan takes only {share}, so other arrays hold the rest."
    elif is_tiny:
        return _FULL, f"The program's whole plan is only {format_bytes(need)}, which fits any device that is not full."
    elif "total" in sizes and need >= _LARGE_PLAN_BYTES:
        return _TOO_LARGE, f"The program's own plan is {format_bytes(need)}, which fills much of a common card."
    elif need > _BEYOND_MOST_DEVICES_BYTES:
        return _TOO_LARGE, f"It needs at least {format_bytes(need)}, which is more than most cards have."
    return None


def _what_is_known(incident: Incident) -> str:
    """States every figure that was read, so that only what the log lacks is called missing."""
    sizes = incident.sizes
    named = {"limit": "the pool may take", "in_use": "live arrays hold", "total": "the program's plan is"}
    facts = [f"{words} {format_bytes(sizes[name])}" for name, words in named.items() if name in sizes]
    if incident.bar:
        facts.append(f"the allocator's bar is {100 - incident.bar.count('_')}% full")
    if incident.marks & {"refused", "after_refusal"}:
        facts.append("the driver refused memory")
    if facts:
        return f"By the log, {', and '.join(facts)}. This program or other arrays may be to blame."
    if incident.space == "host":
        return "No figure for the host's limit, or for what else was in use, was found in the log."
    if incident.requested_bytes and incident.needed_bytes < _LARGE_BYTES:
        return "The request is small, so the device was nearly full: of this program's own arrays, or of others."
    return "No figure for the pool's size, or for what else was in use, was found in the log."
