"""What a reader must know about an explanation's figures: what is withheld, and what they leave out."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.analysis.planned import notes_on_plan
from hloscope.causes.diagnose import Diagnosis
from hloscope.eager.sides import EagerSides
from hloscope.frameworks.base import JAX, Framework
from hloscope.model.dump import Dump
from hloscope.model.record import Record
from hloscope.model.units import format_bytes


def notes_on(
    dump: Dump, record: Record, framework: Framework, sides: EagerSides, diagnosis: Diagnosis
) -> Iterator[str]:
    yield from notes_on_plan(dump, record)
    if dump.optimised and dump.assignment is None and framework.name == JAX:
        yield "JAX_ENABLE_COMPILATION_CACHE=false turns the compilation cache off."
    if dump.assignment and dump.optimised and not dump.optimised.has_op_names:
        yield "Without op names the backward pass cannot be seen, so weights count as inputs, activations as scratch."
    if sides.best is None:
        yield f"There is no eager estimate: {sides.why_no_estimate}."
    elif sides.measured is None:
        if any(finding.cause == "padding" for finding in diagnosis.findings):
            yield "The eager estimate leaves padding out, though eager mode on this device pads arrays too."
        if sides.estimate and sides.estimate.hides_transformations:
            yield "This JAX version hardly marks a backward pass. If there is one, the eager estimate is too low."
    if record.pool_limit_bytes and dump.assignment and dump.assignment.allocated_bytes > record.pool_limit_bytes:
        yield f"The compiled program does not fit the memory limit of {format_bytes(record.pool_limit_bytes)}."
    if record.replicas > 1:
        yield f"The figures are for one of {record.replicas} replicas, each on its own device."
