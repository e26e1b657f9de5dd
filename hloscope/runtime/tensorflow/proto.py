"""Mends the `HloProto` that TensorFlow returns for a compiled function."""

from __future__ import annotations

from collections.abc import Callable

from hloscope.parse.protos.module import outline_of
from hloscope.parse.protos.schema import decode


def with_optimised_module(serialised: bytes, optimised_module: Callable[[], bytes]) -> bytes:
    """While XLA dumps, TensorFlow pairs the buffer assignment with the unoptimised module, which has no schedule.

    Up to 2.16 no module has one on a CPU. There the right one must be kept, since another compilation's names differ.
    """
    if outline_of(serialised).is_scheduled:
        return serialised
    proto, other = decode("Hlo", serialised), optimised_module()
    if not outline_of(other).is_scheduled and _belong_together(proto.module, proto.assignment):
        return serialised
    proto.module = other
    return bytes(proto.SerializeToString())


def _belong_together(module: bytes, assignment: bytes) -> bool:
    computations = (decode("Computation", data) for data in decode("Module", module).computations)
    own = {decode("Instruction", data).id for each in computations for data in each.instructions}
    return own >= {decode("Value", data).position.instruction_id for data in decode("Assignment", assignment).values}
