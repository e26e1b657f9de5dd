"""A module's eager side is measured if its record has that, or else estimated, or else withheld with the reason."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from hloscope.eager.estimate import Estimate, estimate_eager
from hloscope.eager.repeats import OpKey
from hloscope.frameworks.base import Framework
from hloscope.frameworks.clusters import cluster_of
from hloscope.frameworks.names import function_name
from hloscope.model.dump import Dump
from hloscope.model.eager import EagerSide
from hloscope.model.errors import FormatError
from hloscope.model.hlo import Module
from hloscope.model.record import Record


@dataclass(frozen=True)
class EagerSides:
    measured: EagerSide | None
    estimate: Estimate | None
    why_no_estimate: str
    module: Module | None
    framework: Framework

    @property
    def best(self) -> EagerSide | None:
        return self.measured or (self.estimate.side if self.estimate else None)

    @cached_property
    def repeated_ops(self) -> frozenset[OpKey]:
        """An estimate from another process comes without its trace, so this may replay the module again."""
        estimate = self.estimate
        if estimate and estimate.order is None and self.module:
            estimate = estimate_eager(self.module, self.framework)
        return estimate.repeated if estimate else frozenset()


def eager_sides(dump: Dump, record: Record, framework: Framework, estimated_elsewhere: Estimate | None) -> EagerSides:
    module, estimate, reason = dump.unoptimised, None, _obstacle(dump, framework)
    if module and not reason and (estimate := estimated_elsewhere) is None:
        module.walk()  # a damaged file is an error, not a reason to go without
        try:
            estimate = estimate_eager(module, framework)
        except FormatError as error:
            reason = str(error)
    return EagerSides(_measured(dump, record), estimate, reason, module, framework)


def _obstacle(dump: Dump, framework: Framework) -> str:
    module = dump.unoptimised
    if module is None:
        return "before_optimizations.txt is missing"
    if (devices := max(module.partitions, (dump.optimised or module).partitions)) > 1:
        return f"the program is sharded over {devices} devices, and its unoptimised shapes are not one device's"
    if not (dump.optimised or module).has_op_names and not module.has_op_names:  # the first is parsed already
        return (
            "the HLO has no op names, so a backward pass cannot be told from a forward one. Dump again without "
            "--xla_dump_disable_metadata"
        )
    if framework.name is None:
        return "the module does not show which framework made it, so how eager mode would run it is not known"
    return ""


def _measured(dump: Dump, record: Record) -> EagerSide | None:
    """Returns the measurement of this module's function with this module's shapes. A last batch may be shorter."""
    if record.function != function_name(dump.name) or cluster_of(dump.name):
        return None
    # XLA drops unused arguments and JAX narrows 64-bit ones, so the shapes need not all be there.
    sizes = {shape.text.partition("[")[2] for shape in dump.arguments}
    scored = [
        (sum(1 if shape.partition("[")[2] in sizes else -1 for shape in set(shapes)), side)
        for shapes, side in record.eager
    ]
    score, side = max(scored, key=lambda pair: pair[0], default=(-1, None))
    return side if score >= 0 else None
