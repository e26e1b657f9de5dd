"""Recovers the order of a computation's instructions from the heap's trace, for a proto that has no schedule.

Older CPU compilers keep the schedule outside the module. The trace lists when temporaries are made and freed. An
instruction is placed when its value is made, or when a value that it reads is freed, after whatever it needs. If the
trace is "make a, make c, free a", and `b` reads `a` and is an output, the order is a, c, b.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

LOCAL_ID = 0xFFFFFFFF
"""Newer XLA keeps the computation's id in the upper half of an instruction's, and leaves it out of some references."""


class Event(NamedTuple):
    is_free: bool
    instruction: int
    shape_index: tuple[int, ...]


def traced_order(instructions: Mapping[int, Any], events: Iterable[Event]) -> list[int]:
    """`instructions` are by local id, with operands before their users."""
    operands = {own: [number & LOCAL_ID for number in each.operand_ids] for own, each in instructions.items()}
    users: dict[int, list[int]] = {number: [] for number in instructions}
    for user, own in operands.items():
        for operand in own:
            users[operand].append(user)
    wanted = [number for number, each in instructions.items() if each.opcode == "parameter"]
    for event in events:
        wanted += _readers(event, instructions, operands, users) if event.is_free else [event.instruction]
    order: list[int] = []
    entered: set[int] = set()
    pending = [(number, False) for number in reversed([*wanted, *instructions])]
    while pending:
        number, is_ready = pending.pop()
        if is_ready:
            order.append(number)
        elif number not in entered:
            entered.add(number)
            pending += [(number, True), *((operand, False) for operand in reversed(operands[number]))]
    return order


def _readers(
    event: Event, instructions: Mapping[int, Any], operands: Mapping[int, list[int]], users: Mapping[int, Sequence[int]]
) -> Iterator[int]:
    """Follows a value through the instructions that only hand it on."""
    pending, seen = [(event.instruction, event.shape_index)], set()
    while pending:
        holder, index = pending.pop()
        for user in users[holder]:
            opcode = instructions[user].opcode
            if user in seen or (opcode == "get-tuple-element" and index and instructions[user].index != index[0]):
                continue
            seen.add(user)
            yield user
            if opcode == "tuple":
                pending.append((user, (operands[user].index(holder), *index)))
            elif opcode == "bitcast" or (opcode == "get-tuple-element" and index):
                pending.append((user, index[1:]))
