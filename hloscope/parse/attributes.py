"""Reads the attributes of an instruction or a module. Most are never asked for, so each is read on demand."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

_PIECE = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|\'[^\']*\'?|[(\[{]|[)\]}]|, ')
_DEPTH_CHANGE = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}
# condition=%region_1.3, body=%region_0.2
_CALLEE = re.compile(
    r"\b(calls|to_apply|condition|body|true_computation|false_computation|branch_computations)"
    r"=(?:\{([^}]*)\}|([^\s,]+))"
)
_CALLEE_ORDER = {"body": 1, "false_computation": 1}
_ANNOTATIONS = ("Sharding", "xla.sdy.", "annotate_device_placement", "LayoutConstraint")
# backend_config={"known_trip_count":{"n":"8"}}
_KNOWN_TRIP_COUNT = re.compile(r"known_trip_count\W+n\W+(\d{1,18})")
# "lhs_contracting_dimensions":["1"]
_GEMM_CONTRACTING = re.compile(r'"lhs_contracting_dimensions":\[([^\]]*)\]')
# dim_labels=b01f_o01i->b01f
_KERNEL_LABELS = re.compile(r"dim_labels=\w*?_(\w+)->")
# entry_computation_layout={(f32[8,4]{1,0}, s32[])->f32[8]{0}}
_ARRAY = re.compile(r"\w+\[[^\]]*\]")
# sharding={mesh['x'=2,'y'=4], [{'x'}, {}]}, or beside the older form, #sdy.sharding<@mesh, [{\"x\"}, {}]>
_SHARDED_DIMENSIONS = re.compile(r"(?:sharding=\{mesh\[[^\]]*\][^\[]{0,200}|#sdy\.sharding<[^\[]{0,200})\[(\{[^\]]*)\]")
_DIMENSION = re.compile(r"\{([^{}]*)\}")
_AXIS = re.compile(r"""['"]([^'"\\]+)\\?['"]""")
# mesh['x'=2,'y'=4], or in a header, #sdy.mesh<["x"=2, "y"=4]>
_MESH = re.compile(r"(?:sharding=\{mesh|#sdy\.mesh<)\[([^\]]+)\]")
_AXIS_SIZE = re.compile(_AXIS.pattern + r"=(\d{1,9})")
_NUMBER = re.compile(r"\d{1,9}")


class AttributeText(NamedTuple):
    """Implements `model.attributes.Attributes`. Each text is empty or starts with ", "."""

    before_metadata: str = ""
    after_metadata: str = ""
    """This is mostly `backend_config`, which is long and is searched only for the few facts that it holds."""

    @property
    def callees(self) -> tuple[str, ...]:
        return _callees(self.before_metadata)

    @property
    def has_true_branch_first(self) -> bool:
        return "true_computation=" in self.before_metadata

    @property
    def tuple_index(self) -> int:
        return (_numbers(_value(self.before_metadata, "index")) or (0,))[0]

    @property
    def dimensions(self) -> tuple[int, ...] | None:
        return _numbers(_value(self.before_metadata, "dimensions"))

    @property
    def direction(self) -> str | None:
        return _value(self.before_metadata, "direction")

    @property
    def custom_call_target(self) -> str | None:
        return _value(self.before_metadata, "custom_call_target")

    @property
    def is_annotation(self) -> bool:
        return (self.custom_call_target or "").startswith(_ANNOTATIONS)

    @property
    def known_trip_count(self) -> int | None:
        found = _KNOWN_TRIP_COUNT.search(self.after_metadata + self.before_metadata)
        return int(found[1]) if found else None

    @property
    def contracting_dimensions(self) -> tuple[int, ...] | None:
        in_config = _GEMM_CONTRACTING.search(self.after_metadata + self.before_metadata)
        if listed := _numbers(in_config[1] if in_config else _value(self.before_metadata, "lhs_contracting_dims")):
            return listed
        return (-1,) if "matmul" in (self.custom_call_target or "") else None

    @property
    def kernel_labels(self) -> str | None:
        found = _KERNEL_LABELS.search(self.before_metadata)
        return found[1] if found else None

    def numbers(self, key: str) -> tuple[int, ...]:
        return _numbers(_value(self.before_metadata, key)) or ()

    def product_dimensions(self, side: str, kind: str) -> tuple[int, ...]:
        # lhs_batch_dims={0}, or in a library call's configuration, "lhs_batch_dimensions":["0"]
        found = re.search(rf"{side}_{kind}_dim\w+\W+?[\[{{]([^\]}}]*)", self.before_metadata + self.after_metadata)
        return _numbers(found and found[1]) or ()

    @property
    def convolution_labels(self) -> tuple[str, ...]:
        return tuple(re.split("_|->", _value(self.before_metadata, "dim_labels") or ""))

    @property
    def window_sizes(self) -> tuple[int, ...]:
        # window={size=1x3x3x1 stride=1x2x2x1}
        return _numbers((_value(self.before_metadata, "window") or "").partition(" ")[0]) or ()

    @property
    def is_scheduled(self) -> bool:
        return "is_scheduled=true" in self.before_metadata

    @property
    def partitions(self) -> int:
        return (_numbers(_value(self.before_metadata, "num_partitions")) or (1,))[0]

    @property
    def sharding_axes(self) -> tuple[tuple[str, ...], ...] | None:
        found = _SHARDED_DIMENSIONS.search(self.before_metadata)
        return tuple(tuple(_AXIS.findall(names)) for names in _DIMENSION.findall(found[1])) if found else None

    @property
    def mesh(self) -> dict[str, int]:
        found = _MESH.search(self.before_metadata)
        return {name: int(size) for name, size in _AXIS_SIZE.findall(found[1])} if found else {}

    @property
    def replicas(self) -> int:
        return (_numbers(_value(self.before_metadata, "replica_count")) or (1,))[0]

    @property
    def argument_shapes(self) -> tuple[str, ...] | None:
        _, is_stated, signature = self.before_metadata.partition("entry_computation_layout=")
        return tuple(_ARRAY.findall(signature.partition("->")[0])) if is_stated else None

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Splits the text into keys and values, at the commas that lie outside brackets and strings."""
        text = self.before_metadata + self.after_metadata
        cuts, depth = [], 0
        for piece in _PIECE.finditer(text):
            depth += _DEPTH_CHANGE.get(piece[0], 0)
            if depth == 0 and piece[0] == ", ":
                cuts.append(piece.start())
        parts = (text[a + 2 : b].partition("=") for a, b in zip(cuts, [*cuts[1:], len(text)], strict=False))
        return [(key, value) for key, _, value in parts]


def attributes_of(pairs: Iterable[tuple[str, str]]) -> AttributeText:
    """Joins keys and values into attributes, which undoes `pairs`."""
    return AttributeText("".join(f", {key}={value}" for key, value in pairs))


@lru_cache(maxsize=4096)
def _value(text: str, key: str) -> str | None:
    """Returns a flat attribute's value, without its braces or quotes."""
    found = re.search(rf', {key}=(?:\{{([^}}]*)\}}|"([^"]*)"|([^\s,]+))', text)
    return found[found.lastindex or 0] if found else None


def _numbers(text: str | None) -> tuple[int, ...] | None:
    return None if text is None else tuple(map(int, _NUMBER.findall(text)))


@lru_cache(maxsize=4096)
def _callees(text: str) -> tuple[str, ...]:
    found = sorted(_CALLEE.findall(text), key=lambda match: _CALLEE_ORDER.get(match[0], 0))
    return tuple(name.strip(" %") for _, many, one in found for name in (many or one).split(",") if name.strip())
