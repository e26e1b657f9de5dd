"""Why an allocation failed. The remedies point in opposite directions, so a verdict comes with its evidence."""

from __future__ import annotations

from dataclasses import dataclass, replace

from hloscope.analysis.failures.advice import remedy_for, split_of
from hloscope.analysis.failures.verdict import verdict_of
from hloscope.causes.from_log import LogFinding, findings_in
from hloscope.frameworks.locator import is_library, is_own_call
from hloscope.frameworks.pool import Pool
from hloscope.model.hlo import Source
from hloscope.model.log import Hint, Incident, LogBuffer
from hloscope.model.units import format_bytes

_WARNINGS = {
    "retry": "The allocator could not give {size} to a caller that can do without. It costs speed at most.",
    "rematerialization": (
        "The compiler could not bring a program within its budget by recomputing, and expects it to need {size}."
        "{outlook}"
    ),
    "involuntary_remat": (
        "To change a value's sharding, XLA copies it whole to every device. Add sharding constraints that go step by "
        "step. See `hloscope help gathered`."
    ),
    "unused_donation": "Some donated arguments match no output's shape and type, so donating them saves nothing.",
    "captured_constants": "Large arrays were baked in. Pass them as arguments. See `hloscope help large_constant`.",
    "arguments_too_large": "Arguments and results alone ({size}) exceed the device. Check their shapes and sharding.",
    "cudnn_search": "cuDNN could not time its convolution algorithms, which often means that little memory was free.",
    "too_many": "The log has more distinct failures than are kept; those in the middle are left out.",
}


@dataclass(frozen=True)
class Failure:
    verdict: str
    requested_bytes: int | None
    """The size is read from the log, which may have rounded it."""
    module: str | None
    buffers: tuple[LogBuffer, ...]
    evidence: str
    remedy: str
    findings: tuple[LogFinding, ...]
    source: Source | None
    """This is the user's innermost line in the traceback."""
    is_cut: bool
    memory_space: str = "device"
    """What ran out is "device", "host", or "vmem" for any small memory on the chip."""


@dataclass(frozen=True)
class LogWarning:
    kind: str
    count: int
    summary: str


def explain_hint(hint: Hint, *, has_failed: bool) -> LogWarning:
    outlook = "" if has_failed else " The program may still run; `hloscope run` shows why it is large."
    size = format_bytes(hint.size_bytes) if hint.size_bytes else "an unstated amount"
    return LogWarning(hint.kind, hint.count, _WARNINGS[hint.kind].format(size=size, outlook=outlook))


def judge(
    incident: Incident, *, plan_bytes: int | None = None, limit_bytes: int | None = None, pool: Pool | None = None
) -> Failure:
    """Gives a failure its verdict, remedy and findings.

    The options come from the failed module's dump, if there is one.
    """
    incident = replace(incident, sizes=_known_sizes(incident, plan_bytes, limit_bytes))
    verdict, evidence = verdict_of(incident)
    buffers = [replace(b, source=None) if b.source and is_library(b.source.file) else b for b in incident.buffers]
    # The causes are about a compiled program's main memory, and would only mislead for an innocent one.
    has_causes = (
        not incident.marks & {"tensor", "host_copy"} and incident.space != "vmem" and verdict != "device_already_full"
    )
    return Failure(
        verdict,
        incident.requested_bytes,
        incident.module,
        tuple(buffers),
        f"{evidence} {split_of(incident) if has_causes else ''}".rstrip(),
        remedy_for(verdict, incident, pool or Pool()),
        tuple(findings_in(incident, buffers) if has_causes else ()),
        next((f for f in reversed(incident.frames) if not is_library(f.file) and not is_own_call(f.file)), None),
        "cut" in incident.marks,
        incident.space,
    )


def _known_sizes(incident: Incident, plan_bytes: int | None, limit_bytes: int | None) -> dict[str, int]:
    sizes = dict(incident.sizes)
    if incident.space == "device":
        if "card" in sizes:  # the driver's own allocator has no pool, and its limit binds nothing
            sizes |= {"limit": sizes["card"], "in_use": sizes["card"] - sizes["card_free"]}
            sizes.pop("most_in_use", None)
        elif limit := limit_bytes or sizes.get("announced"):
            sizes.setdefault("limit", limit)
    # A dump's plan is for the device, which on the CPU backend is the host.
    if plan_bytes and (incident.space == "device" or not incident.marks & {"pinned", "tpu_compile", "on_chip"}):
        sizes["total"] = plan_bytes
    return sizes
