"""What a diagram of one step shows: the buffers that are live, what holds them, and what they wait for.

Like buffers are grouped and small ones folded, so that the picture stays readable for any module.
"""

from __future__ import annotations

from collections import Counter

from hloscope.analysis.explanation import Explanation
from hloscope.analysis.pictures.layer_groups import layer_groups
from hloscope.analysis.pictures.parts import Box, Branch, Conditional, Edge, Frame, Node, Op, Picture
from hloscope.causes.catalog import CAUSES
from hloscope.frameworks.names import op_family, scope_path
from hloscope.memory.flow import Buffer, leaves, lineage
from hloscope.memory.schedule import Region
from hloscope.memory.spans import series
from hloscope.model.errors import HloscopeError
from hloscope.model.hlo import Instruction, Source

# Limits that keep the diagram readable on one screen.
_MAX_SINGLE_BUFFERS = 16  # with no more visible buffers than this, each buffer of a finding gets its own box
_MAX_BOXES = 18
_MAX_CONDITIONALS = 4
_MAX_OPS = 16
_MIN_SHARE = 0.005  # of the live bytes; a smaller box is folded
# These only name or move data, so they say nothing about what a fusion or a branch computes.
_PLUMBING_OPCODES = frozenset({"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "broadcast", "copy"})


def draw_step(explanation: Explanation, around: str | None = None) -> Picture:
    timeline = explanation.timeline
    step = timeline.peak_step if around is None else _step_named(explanation, around)
    return _Builder(explanation, step).build()


def _step_named(explanation: Explanation, name: str) -> int:
    import difflib

    schedule = explanation.timeline.schedule
    bare = name.removeprefix("%").partition("{")[0]
    if bare in schedule.step_of:
        return schedule.step_of[bare]
    for step, instruction in enumerate(schedule.steps):
        if any(op.name == bare for op in schedule.fused(instruction)):
            return step
    close = ", ".join(difflib.get_close_matches(bare, schedule.names, 4))
    hint = f"Similar names: {close}." if close else "`hloscope explain --json` lists names."
    raise HloscopeError(f"{explanation.dump.path}: has no instruction named {name!r}. {hint}")


def _ops_among(instructions: list[Instruction]) -> list[tuple[str, int]]:
    return Counter(
        op_family(i.op_name) or i.opcode for i in instructions if i.opcode not in _PLUMBING_OPCODES
    ).most_common()


class _Builder:
    def __init__(self, explanation: Explanation, step: int) -> None:
        self._explanation, self._attribution = explanation, explanation.attribution
        self._timeline = timeline = explanation.timeline
        self._schedule, self._step = timeline.schedule, step
        self._focus = timeline.schedule.steps[step] if step < len(timeline.schedule.steps) else None
        self._live = timeline.live_at(step)
        self._ops: dict[object, Op] = {}
        self._counted: set[tuple[Op, str]] = set()
        self._branches: dict[str, Branch] = {}
        self._results: dict[Buffer, Conditional] = {}
        # Other causes name the producers of their buffers, which the boxes show already.
        self._culprits = {
            instruction.name: position
            for position, suspect in enumerate(explanation.diagnosis.suspects)
            if CAUSES[suspect.cause].blames_construct
            for instruction in suspect.instructions
        }
        # The step reads or writes these buffers.
        self._touched = set(timeline.flow.inputs.get(step, ())) | {b for b in self._live if b.start == step}
        self.picture = Picture(step, timeline.live_bytes[step], step == timeline.peak_step)

    def build(self) -> Picture:
        for owner in self._chosen_conditionals():
            self._add_conditional(owner)
        self._add_boxes()
        if self._focus:
            self._place(self._op(self._focus), self._focus)
        for box in self.picture.boxes:
            self._connect(box)
        return self.picture

    def _chosen_conditionals(self) -> list[Instruction]:
        """Picks the conditionals to draw, in schedule order.

        At the peak it prefers culprits, and elsewhere those around the step.
        """
        around = [region.owner for region in self._schedule.enclosing(self._focus)] + [self._focus]
        culprits = [self._schedule.instructions.get(name) for name in self._culprits]
        owners = culprits + around if self.picture.is_peak else around + culprits
        owners += [b.instruction for b in sorted(self._live, key=lambda b: -self._live[b])[:_MAX_BOXES]]
        chosen = {i.name: i for i in owners if i and i.opcode == "conditional" and i.name in self._schedule.regions}
        return sorted(list(chosen.values())[:_MAX_CONDITIONALS], key=self._schedule.step)

    def _add_conditional(self, owner: Instruction) -> None:
        regions = self._schedule.regions[owner.name]
        branches = [self._branch(region) for region in regions]
        conditional = Conditional(
            owner.name, self._attribution.source_of(owner), branches, self._culprits.get(owner.name)
        )
        if not conditional.source and owner.op_name:
            conditional.title = "/".join(scope_path(owner.op_name)[-2:])
        self.picture.conditionals.append(conditional)
        self._branches |= {region.computation: branch for region, branch in zip(regions, branches, strict=True)}
        for result in self._timeline.flow.results.get(owner.name, {}).values():
            self._results |= {b: conditional for b in (result, *result.merges) if b.start >= regions[0].first}

    def _branch(self, region: Region) -> Branch:
        ops = [op for i in self._schedule.steps[region.first : region.last + 1] for op in self._schedule.fused(i)]
        results = leaves(self._timeline.flow.root(region.computation))
        fills = [b for b in results if b.start >= region.first and self._attribution.is_fill(list(lineage(b))[-1])]
        return Branch(region.label, self._need_bytes(region), _ops_among(ops), len(fills))

    def _need_bytes(self, region: Region) -> int:
        timeline = self._timeline
        own = [b for b in timeline.temporaries if region.first <= b.start <= region.last]
        spans = [(b.start, region.last, b.size_bytes) for b in own if b.end > region.last]
        spans += [span for b in own if b.end <= region.last for span in timeline.charges[b]]
        return min(max(series(spans, region.last + 1)), max(timeline.live_bytes[region.first : region.last + 1]))

    def _add_boxes(self) -> None:
        picture, min_bytes = self.picture, _MIN_SHARE * self.picture.live_bytes
        ranked = sorted(self._grouped(min_bytes), key=self._priority, reverse=True)
        picture.boxes = [box for box in ranked[:_MAX_BOXES] if self._priority(box) >= min_bytes]
        picture.boxes.sort(key=lambda box: -box.size_bytes)
        # A layer gets a frame only if one of its boxes is drawn.
        framed = {(box.finding, box.layer) for box in picture.boxes}
        for box in ranked:
            place = (box.finding, box.layer if (box.finding, box.layer) in framed else "")
            frame = picture.frames.setdefault(place, Frame())
            frame.size_bytes += box.size_bytes
            if box not in picture.boxes:
                frame.folded += len(box.buffers)
                frame.folded_bytes += box.size_bytes

    def _priority(self, box: Box) -> int:
        """Ranks a box by its size. At a step that the user chose, what that step reads and writes comes first."""
        if self.picture.is_peak or self._touched.isdisjoint(box.buffers) or box.buffers[0].value.shape.is_tuple:
            return box.size_bytes
        return box.size_bytes + self.picture.live_bytes

    def _grouped(self, min_bytes: float) -> list[Box]:
        owners = self._explanation.diagnosis.owners
        visible = {buffer for buffer, size_bytes in self._live.items() if size_bytes >= min_bytes}
        singles = visible & owners.keys() if len(visible) <= _MAX_SINGLE_BUFFERS else set()
        groups: dict[object, Box] = {}
        # A conditional's buffers are drawn with it, not with their layer.
        free = [b for b in self._live if b not in self._results and not self._branches_around(b.instruction)]
        tree = self._explanation.layers
        layers = layer_groups({b: tree.of(b) for b in free}, self._live) if tree else {}
        for buffer, size_bytes in self._live.items():
            source, name = self._attribution.source(buffer), self._attribution.op_name(buffer)
            kind = buffer.allocation.kind
            made_by = name if kind == "argument" else op_family(name)
            group = self._group_of(buffer, source or made_by, singles)
            key = (kind, buffer.value.shape.text, owners.get(buffer), layers.get(buffer), group)
            box = groups.setdefault(key, Box([], 0, made_by, source, owners.get(buffer), layers.get(buffer, "")))
            if made_by != box.made_by and not box.made_by.endswith(", ..."):
                box.made_by += ", ..."
            box.buffers.append(buffer)
            box.size_bytes += size_bytes
        return list(groups.values())

    def _group_of(self, buffer: Buffer, origin: Source | str, singles: set[Buffer]) -> object:
        """Returns what buffers of one kind, shape and finding must also have in common to share a box."""
        if buffer in self._results:
            return self._results[buffer]
        if buffer in singles:
            return buffer
        if buffer.allocation.kind != "temporary":
            return None
        if buffer not in self._touched:
            return origin, "waiting"
        return origin, "written" if buffer.start == self._step else "read"

    def _connect(self, box: Box) -> None:
        first = box.buffers[0]
        edges: list[Edge] = []
        if conditional := self._results.get(first):
            edges += [(branch, box, False) for branch in conditional.branches]
        else:
            if first.is_temporary:
                self._place(box, first.instruction)
            # Arrows come from the maker if it is running or a culprit, and go to the running op if that reads the box.
            for buffer in box.buffers:
                maker = buffer.instruction
                if maker and buffer.is_temporary and (maker is self._focus or self._is_drawn_culprit(maker)):
                    edges.append((self._op(maker), box, False))
                if self._focus and self._step in buffer.uses:
                    edges.append((box, self._op(self._focus), False))
        is_bystander = box.finding is None and self._explanation.findings and self.picture.is_peak
        if not is_bystander:
            waiting = [b for b in box.buffers if b.is_temporary and self._step not in b.uses]
            later = {next((s for s in self._timeline.flow.readers(b) if s > self._step), None) for b in waiting}
            for step in sorted(filter(None, later)):
                reader = self._schedule.steps[step]
                if reader and (node := self._reader(reader, box)):
                    edges.append((box, node, True))
        self.picture.edges += dict.fromkeys(edges)

    def _is_drawn_culprit(self, instruction: Instruction) -> bool:
        return instruction.name in self._culprits and instruction.opcode != "conditional" and len(self._ops) < _MAX_OPS

    def _reader(self, reader: Instruction, box: Box) -> Node | None:
        if self._is_drawn_culprit(reader):
            return self._op(reader)
        if (
            reader.computation in self._branches
            and box.buffers[0] not in self._results
            and box not in self.picture.inside
        ):
            return self._branches[reader.computation]
        if self._timeline.flow.after_forward[self._schedule.step(reader)] and not box.buffers[0].after_forward:
            if "backward" not in self._ops:
                self._ops["backward"] = Op("the backward pass", [], None)
                self.picture.ops.append(self._ops["backward"])
            return self._ops["backward"]
        return self._op(reader) if len(self._ops) < _MAX_OPS else None

    def _op(self, instruction: Instruction) -> Op:
        source, is_focus = self._attribution.source_of(instruction), instruction is self._focus
        fused = _ops_among(self._schedule.fused(instruction)) if instruction.opcode == "fusion" else []
        title = op_family(instruction.op_name) or instruction.opcode
        if sum(count for _, count in fused) > 1:
            title = "fusion"
        elif fused:
            title, fused = fused[0][0], []
        key = (title, source, is_focus, self._culprits.get(instruction.name))
        if key not in self._ops:
            self._ops[key] = Op(title, fused, source, self._culprits.get(instruction.name), is_focus, 0)
            self.picture.ops.append(self._ops[key])
        op = self._ops[key]
        if (op, instruction.name) not in self._counted:
            self._counted.add((op, instruction.name))
            op.count += 1
        return op

    def _place(self, node: Box | Op, instruction: Instruction | None) -> None:
        for branch in self._branches_around(instruction):
            self.picture.inside[node] = branch

    def _branches_around(self, instruction: Instruction | None) -> list[Branch]:
        regions = self._schedule.enclosing(instruction)
        return [self._branches[region.computation] for region in regions if region.computation in self._branches]
