"""Words the first and the last thing that every output says: what the program needs and why, and what is left to do."""

from __future__ import annotations

from hloscope.analysis import outlook
from hloscope.analysis.explanation import Explanation
from hloscope.causes.evidence import MIN_BYTES, MIN_SHARE, inventory
from hloscope.eager.verdict import INFLATION, is_within_error
from hloscope.memory.timeline import MOST
from hloscope.model.record import Ending
from hloscope.model.roles import Role
from hloscope.model.units import format_bytes, format_range
from hloscope.render.words import ROLE_TITLES, printable

_ROLES_NAMED = 3
"""One sentence names at most this many roles. The table has them all."""
_LEAST_SHARE_NAMED = 0.01
_MUCH_UNEXPLAINED = 0.25
"""Beside a good remedy, what has no known cause is mentioned only from this share of the peak."""
_EAGER_PADS = "Eager mode needs {} and its own padding, which is not known, so the two cannot be compared."
_MOSTLY_STATE = (
    "Weights, their gradients and optimizer state are {share:.0%} of it, and no remedy for activations would save "
    "much. What helps is sharding them over more devices, a leaner optimizer (Adafactor, or SGD with momentum), or a "
    "smaller type (bfloat16 for the weights or for Adam's first moment)."
)
_MOSTLY_WEIGHTS = (
    "{held} are {share:.0%} of it, and no remedy for activations would save much. What helps is sharding them over "
    "more devices, or a smaller type (bfloat16, or quantised weights)."
)
_MOSTLY_ARGUMENTS = (
    "Arguments, results and constants are {share:.0%} of it, so no remedy for the temporaries would save much. What "
    "helps is passing or returning less at once, a smaller type, or sharding them over more devices."
)


def headline(explanation: Explanation) -> str:
    """Says what the program needs, after any doubt that it is the one to judge."""
    return " ".join(filter(None, [explanation.doubt_about_run, _need(explanation)]))


def _need(explanation: Explanation) -> str:
    """States the need, and then the comparison with eager mode if compiling is to blame, or else the roles."""
    allocated = explanation.allocated_bytes
    if allocated is None:
        return "The compiled program's memory is unknown: this dump holds only HLO."
    if explanation.split_step:
        return (
            f"The step is split into clusters, and this one needs {format_bytes(allocated)}. The whole step needs more."
        )
    target = explanation.record.target
    subject = f"Planned for {printable(target)}, the program" if target else "The compiled program"
    need = f"{subject} needs {format_bytes(allocated)}"
    if unknown := explanation.unknown_spaces:
        spaces = " and ".join(f"{format_bytes(size)} in memory space {color}" for color, size in unknown.items())
        return f"{need}, and {spaces}, which hloscope does not know and which may be on the device too."
    detail = _against_eager(explanation, allocated) if explanation.is_inflated else chief_roles(explanation)
    if padding_bytes := explanation.unestimated_padding_bytes:
        need += f", of which {format_bytes(padding_bytes)} is padding to whole tiles"
        if explanation.is_inflated:
            return f"{need}. The rest is {_against_eager(explanation, allocated - padding_bytes)}."
        return f"{need}."
    return (f"{need}: {detail}." if detail else f"{need}.") + _graph_mode(explanation, allocated)


def opening(explanation: Explanation) -> list[str]:
    """Gives the headline and the roles, for an output that has no room for their table."""
    roles = chief_roles(explanation) if explanation.is_inflated else ""
    return [headline(explanation), f"It is {roles}."] if roles else [headline(explanation)]


def chief_roles(explanation: Explanation) -> str:
    """Names the largest roles, as in "94% activations, 3% optimizer state, 1% weights"."""
    if explanation.roles is None or not explanation.allocated_bytes:
        return ""
    shares = {role: size / explanation.allocated_bytes for role, size in explanation.roles.at_peak.items()}
    chief = sorted(shares, key=lambda role: -shares[role])[:_ROLES_NAMED]
    return ", ".join(f"{shares[r]:.0%} {ROLE_TITLES[r]}" for r in chief if shares[r] >= _LEAST_SHARE_NAMED)


def eager_line(explanation: Explanation) -> str:
    """Qualifies the comparison with eager mode, or makes the whole comparison if the headline does not."""
    eager, allocated = explanation.eager.summary if explanation.eager else None, explanation.allocated_bytes
    if eager is None:
        return ""
    figure = f"{format_range(eager.peak_bytes, eager.worst_peak_bytes)} ({eager.kind})"
    if eager.out_of_memory:
        return f"Eager mode ran out of memory, after reaching {format_bytes(eager.worst_peak_bytes)} (measured)."
    if explanation.verdict is None or allocated is None:
        return _EAGER_PADS.format(figure) if explanation.unestimated_padding_bytes else f"Eager mode needs {figure}."
    if explanation.is_inflated:
        statement = _why_a_range(explanation)
    elif _graph_mode(explanation, allocated):  # XLA needs far more than graph mode, so it is not cleared
        statement = f"Running eagerly would not help much: eager mode needs {figure}."
    else:
        statement = f"Compiling is not to blame: eager mode needs {figure}."
    if is_within_error(allocated - explanation.unestimated_padding_bytes, eager):
        statement += " That verdict lies within the estimate's error: `run --compare-eager` or `compare` measures it."
    return statement.strip()


def conclusion(explanation: Explanation) -> str:
    """Says what the findings leave unexplained, or what remains to be done if no remedy saves much."""
    if explanation.roles is None or explanation.dump.optimised is None:
        return ""
    if explanation.unknown_spaces or explanation.split_step:
        return "" if explanation.findings else "No findings in the memory that is counted."
    if excess_bytes := outlook.unexplained_excess_bytes(explanation):
        return (
            f"{format_bytes(excess_bytes)} of the excess over eager mode have no known cause. "
            "hloscope.trials(fn, *args) shows whether one of the compiler's options removes them."
        )
    if outlook.has_a_good_remedy(explanation):
        return _unexplained(explanation, _MUCH_UNEXPLAINED)
    return _without_a_remedy(explanation, explanation.roles.at_peak)


def _without_a_remedy(explanation: Explanation, roles: dict[Role, int]) -> str:
    """Only a program that is mostly its arguments and results is told that nothing would help."""
    if share := outlook.share_if_mostly(explanation, outlook.MODEL_STATE):
        if roles[Role.OPTIMIZER_STATE]:
            return _MOSTLY_STATE.format(share=share)
        held = "Weights and their gradients" if roles[Role.GRADIENTS] else "Weights"
        return _MOSTLY_WEIGHTS.format(held=held, share=share)
    timeline, findings = explanation.timeline, explanation.findings
    if findings and (saved_bytes := outlook.joint_saving_bytes(explanation, explanation.diagnosis.suspects)):
        return f"Each remedy alone saves little, but together they save about {format_bytes(saved_bytes)} (predicted)."
    if timeline.resident_share > MOST:
        if any(finding.bytes for finding in findings):
            return _MOSTLY_ARGUMENTS.format(share=timeline.resident_share)
    elif unexplained := _unexplained(explanation, MIN_SHARE):
        return unexplained
    elif any(suspect.remedy.lever for suspect in explanation.diagnosis.suspects):
        return "Other steps need nearly as much as the peak, so mend those too: `hloscope timeline` shows them."
    if findings:
        return ""
    if explanation.doubt_about_run:
        return "No findings in this module, which does not clear the run."
    if explanation.record.ending is Ending.OUT_OF_MEMORY_HERE:
        return "No findings, although this program ran out of memory."
    return "No findings: this program looks healthy."


def _unexplained(explanation: Explanation, least_share: float) -> str:
    held = outlook.unexplained(explanation)
    if (size_bytes := sum(held.values())) < max(least_share * explanation.timeline.peak_bytes, MIN_BYTES):
        return ""
    source = explanation.attribution.source(max(held, key=held.__getitem__))
    place = f" The largest is made at {printable(source.short)}." if source else ""
    return f"{format_bytes(size_bytes)} of temporaries at the peak have no known cause ({inventory(held)}).{place}"


def _against_eager(explanation: Explanation, allocated_bytes: int) -> str:
    assert explanation.eager
    eager = explanation.eager.summary
    figure = f"what eager mode needs ({format_range(eager.peak_bytes, eager.worst_peak_bytes)}, {eager.kind})"
    if explanation.verdict == "inflated":
        return f"{_times(allocated_bytes, eager.worst_peak_bytes)} {figure}"
    return f"up to {_times(allocated_bytes, eager.peak_bytes)} {figure}"


def _graph_mode(explanation: Explanation, allocated_bytes: int) -> str:
    graph_bytes = explanation.graph_mode_bytes
    if not graph_bytes or allocated_bytes <= INFLATION * graph_bytes:
        return ""
    return (
        f" Graph mode needs only {format_bytes(graph_bytes)} (measured), so leaving out jit_compile=True is a remedy."
    )


def _why_a_range(explanation: Explanation) -> str:
    eager = explanation.eager
    if eager is None or not eager.unknowns or eager.summary.peak_bytes == eager.summary.worst_peak_bytes:
        return ""
    pays = "; compiled code always pays for the worst case" if explanation.verdict == "depends" else ""
    return f"Eager mode's need depends on {' and '.join(eager.unknowns)}{pays}."


def _times(allocated_bytes: int, eager_bytes: int) -> str:
    return f"{allocated_bytes / eager_bytes:,.1f} times" if eager_bytes else "more than"
