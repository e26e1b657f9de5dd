"""Finds the line of the user's code that an instruction belongs to."""

from __future__ import annotations

import re
from functools import cached_property, lru_cache

from hloscope.frameworks.base import Framework
from hloscope.model.hlo import Frame, Instruction, Module, Source

_LIBRARY = re.compile(
    r"[/\\](?:site|dist)-packages[/\\]|[/\\]lib[/\\]python\d[.\d]*[/\\]|^<frozen |^<embedded"
    r"|(?:^|[/\\])(?:tensorflow[/\\]python|jax[/\\]_src|keras[/\\]src)[/\\]"
)
_FRAMEWORKS = "jax|jaxlib|flax|equinox|haiku|optax|chex|keras|tf_keras|tensorflow|jaxtyping|numpy|absl|wrapt"
_INSTALLED_MODEL = re.compile(rf"[/\\](?:site|dist)-packages[/\\](?!(?:{_FRAMEWORKS})[/\\])")
# Whatever called `analyze` made none of the ops. Stored dumps know `runtime` by its earlier name, `capture`.
_OWN_CALL = re.compile(r"[/\\]hloscope[/\\](?:runtime|capture|api|fixes)[/\\]")


@lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    return not file or bool(_LIBRARY.search(file))


def is_own_call(file: str) -> bool:
    return bool(_OWN_CALL.search(file))


class Locator:
    """A locator gives the source lines of one module's instructions."""

    def __init__(self, module: Module | None, framework: Framework, *, unoptimised: Module | None = None) -> None:
        """In `unoptimised` every forward op still has its name, which is how TensorFlow's gradients get a line."""
        self.unoptimised = unoptimised
        self._frames = module.frames if module else {}
        self._framework = framework
        self._named_in = (unoptimised or module) if framework.has_unique_op_names else None
        self._stacks: dict[int, tuple[Frame, ...]] = {}

    def stack(self, instruction: Instruction) -> tuple[Frame, ...]:
        """Gives the user's frames, innermost first."""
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
        if self._by_name and (forward := self._forward_source(instruction.op_name)):
            return forward
        return location if location and not is_library(location.file) else None

    def library_source(self, instruction: Instruction) -> Source | None:
        """Gives the innermost line outside the frameworks, if that lies in an installed library such as keras-hub."""
        location = instruction.location
        frame = self._frames.get(location) if isinstance(location, int) else location and Frame(location, "", 0)
        while frame and is_library(frame.source.file):
            if _INSTALLED_MODEL.search(frame.source.file) and not is_own_call(frame.source.file):
                return frame.source
            frame = self._frames.get(frame.parent)
        return None

    def _forward_source(self, op_name: str) -> Source | None:
        name = self._framework.forward_op_of(op_name)
        if name is None:
            return self._by_name.get(op_name)
        while name and name not in self._by_name:
            name = name.rpartition("/")[0]
        return self._by_name.get(name)

    @cached_property
    def _by_name(self) -> dict[str, Source]:
        """Gives the lines of the forward ops, and of each scope's last op, by name."""
        ops: dict[str, Source] = {}
        scopes: dict[str, Source] = {}
        for instruction in self._named_in.instructions() if self._named_in else ():
            location, name = instruction.location, instruction.op_name
            if not isinstance(location, Source) or is_library(location.file):
                continue
            if self._framework.forward_op_of(name) is None:
                ops.setdefault(name, location)
                scopes[name.rpartition("/")[0]] = location
        scopes.pop("", None)
        ops.pop("", None)
        return scopes | ops
