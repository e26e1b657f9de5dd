"""Which line of the user's code an instruction or a buffer belongs to."""

from __future__ import annotations

import re
from collections import Counter
from functools import cached_property, lru_cache

from hloscope.memory.flow import Buffer, descent, lineage
from hloscope.memory.timeline import Timeline
from hloscope.model.hlo import Frame, Instruction, Module, Source
from hloscope.model.names import is_backward

_LIBRARY = re.compile(
    r"[/\\](?:site|dist)-packages[/\\]|[/\\]lib[/\\]python\d[.\d]*[/\\]|^<frozen |^<embedded"
    r"|(?:^|[/\\])(?:tensorflow[/\\]python|jax[/\\]_src|keras[/\\]src)[/\\]"
)
# Whatever called `analyze` made none of the ops.
_OWN_CALL = re.compile(r"[/\\]hloscope[/\\](?:capture|api)[/\\]")
_FILLS = frozenset({"broadcast", "constant", "parameter", "tuple", "bitcast", "copy"})
# gradient_tape/cond/gradients/cond/matmul_grad/MatMul
_GRADIENT_OF = re.compile(r"(?:.*/)?gradients/(.+?)_grad(?:_\d+)?/")


@lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    return not file or bool(_LIBRARY.search(file))


def is_own_call(file: str) -> bool:
    return bool(_OWN_CALL.search(file))


def _is_generated(op_name: str) -> bool:
    """Whether TensorFlow added the op, for a gradient or a call."""
    return is_backward(op_name) or op_name.startswith("XLA_") or "/FakeParam" in op_name or "/TensorListPush" in op_name


class Locator:
    """Source lines of one module's instructions."""

    def __init__(self, module: Module | None, *, named_in: Module | None = None) -> None:
        """`named_in` is the unoptimised module of a TensorFlow dump, where every forward op still has its name."""
        self._frames = module.frames if module else {}
        self._named_in = named_in
        self._stacks: dict[int, tuple[Frame, ...]] = {}

    def stack(self, instruction: Instruction) -> tuple[Frame, ...]:
        """The user's frames, innermost first."""
        location = instruction.location
        if not isinstance(location, int):
            source = self.source(instruction)
            return (Frame(source, "", 0),) if source else ()
        if location not in self._stacks:
            frames, frame = [], self._frames.get(location)
            while frame and not is_own_call(frame.source.file):
                if not is_library(frame.source.file):
                    frames.append(frame)
                frame = self._frames.get(frame.parent)
            self._stacks[location] = tuple(frames)
        return self._stacks[location]

    def source(self, instruction: Instruction) -> Source | None:
        location = instruction.location
        if isinstance(location, int):
            stack = self._stacks.get(location) or self.stack(instruction)
            return stack[0].source if stack else None
        if self._named_in and (forward := self._forward_source(instruction.op_name)):
            return forward
        return location if location and not is_library(location.file) else None

    def _forward_source(self, op_name: str) -> Source | None:
        """TensorFlow gives gradient ops and zero fills the line of `tape.gradient`. Their names tell more."""
        if not self._by_name:
            return None
        if not _is_generated(op_name):
            return self._by_name.get(op_name)
        gradient = _GRADIENT_OF.match(op_name)
        name = gradient[1] if gradient else op_name.rpartition("gradient_tape/")[2].rpartition("/")[0]
        while name and name not in self._by_name:
            name = name.rpartition("/")[0]
        return self._by_name.get(name)

    @cached_property
    def _by_name(self) -> dict[str, Source]:
        """Lines of the forward ops, and of each scope's last op."""
        ops: dict[str, Source] = {}
        scopes: dict[str, Source] = {}
        for computation, _ in self._named_in.walk() if self._named_in else ():
            for instruction in computation.instructions.values():
                location, name = instruction.location, instruction.op_name
                if isinstance(location, Source) and not is_library(location.file) and not _is_generated(name):
                    ops.setdefault(name, location)
                    scopes[name.rpartition("/")[0]] = location
        scopes.pop("", None)
        ops.pop("", None)
        return scopes | ops


class Attribution:
    """Real producers and source lines of a timeline's buffers."""

    def __init__(self, timeline: Timeline, locator: Locator) -> None:
        self.locator, self._timeline, self._schedule = locator, timeline, timeline.schedule
        self._named: dict[Buffer, Instruction | None] = {}
        self._producers: dict[Buffer, Buffer] = {}

    def is_fill(self, buffer: Buffer) -> bool:
        """One constant, repeated: the zeros that tracing adds."""
        instruction = buffer.instruction
        if instruction is None or instruction.opcode not in ("broadcast", "fusion"):
            return False
        read = self._timeline.flow.inputs.get(self._schedule.step_of.get(instruction.name, -1), ())
        if any(b.value.shape.dimensions for b in read):
            return False
        return all(i.opcode in _FILLS for i in self._schedule.fused(instruction))

    def producer(self, buffer: Buffer) -> Buffer:
        """The value that was really computed, behind phis and copies. A zero fill only if there is no other."""
        if not buffer.merges:
            return buffer
        if buffer not in self._producers:
            fill = None
            for origin in lineage(buffer):
                if not origin.merges:
                    if not self.is_fill(origin):
                        break
                    fill = fill or origin
            else:
                origin = fill or buffer
            self._producers[buffer] = origin
        return self._producers[buffer]

    def named_op(self, buffer: Buffer) -> Instruction | None:
        """The instruction whose metadata speaks for a buffer: its producer, or else what it serves."""
        if buffer not in self._named:
            self._named[buffer] = self._find_named_op(buffer)
        return self._named[buffer]

    def source(self, buffer: Buffer) -> Source | None:
        named = self.named_op(buffer)
        return self.locator.source(named) if named else None

    def op_name(self, buffer: Buffer) -> str:
        """For an argument, its name."""
        if buffer.allocation.parameter is not None and buffer.start == 0:
            return "" if buffer.op_name == "XLA_Args" else buffer.op_name
        named = self.named_op(buffer)
        return named.op_name if named else ""

    def speaker(self, instruction: Instruction | None, output: int | None = None) -> Instruction | None:
        """The instruction itself if it has a location, else the op inside it that has."""
        if instruction is None:
            return None
        if instruction.opcode != "fusion":
            return instruction if instruction.location or "/" in instruction.op_name else None
        if output is not None and self._schedule.module:
            # A fusion's metadata names just one of its ops, which is wrong for its other outputs.
            for callee in instruction.callees():
                body = self._schedule.module.computations[callee]
                for name in body.root.operands[output : output + 1] if body.root.opcode == "tuple" else ():
                    if name in body.instructions and body.instructions[name].location:
                        return body.instructions[name]
        if instruction.location:
            return instruction
        located = [i for i in self._schedule.fused(instruction) if i.location and i.opcode != "parameter"]
        return located[-1] if located else instruction if "/" in instruction.op_name else None

    def common_source(self, instructions: list[Instruction]) -> Source | None:
        counts = Counter(source for i in instructions if (source := self.locator.source(i)))
        return counts.most_common(1)[0][0] if counts else None

    def _find_named_op(self, buffer: Buffer) -> Instruction | None:
        producer = self.producer(buffer)
        index = producer.value.shape_index
        own = self.speaker(producer.instruction, index[0] if len(index) == 1 else None)
        if own and own.location and own.opcode != "parameter" and not own.op_name.startswith("XLA_"):
            return own
        steps = self._schedule.steps
        for later in descent(buffer):
            served = [later.instruction] if later.value.is_phi else []
            for instruction in served + [steps[use] for use in later.uses[:4]]:
                if (named := self.speaker(instruction)) and named.location and named.opcode != "parameter":
                    return own if own and own.opcode != "parameter" and not self.locator.source(named) else named
        regions = self._schedule.enclosing(buffer.instruction)
        return own or (regions[-1].owner if regions else None)
