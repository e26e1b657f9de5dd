"""Prints the attributes of a proto's instruction: those that hloscope reads, and those that decide a result's shape."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hloscope.parse.protos.values import checked_name, listed, quoted

_WITH_DIMENSIONS = {"broadcast", "reduce", "transpose", "reverse", "map"}
"""XLA prints the dimensions of these even if there are none."""
_PLAIN = {"kind", "direction", "k", "largest", "is_stable", "indices_are_sorted", "unique_indices"}
_LISTS = {"dynamic_slice_sizes", "slice_sizes", "fft_length"}
_FFT_TYPES = ("FFT", "IFFT", "RFFT", "IRFFT")
# {"known_trip_count":{"n":"8"}}
_DICTIONARY = re.compile(rb"\{[\s!-~]*\}")


def attributes(instruction: Any) -> Iterator[str]:
    """A proto leaves out zeros and empty lists, so the opcode must tell where they are meant."""
    opcode = instruction.opcode
    if opcode == "get-tuple-element":
        yield f"index={instruction.index}"
    elif opcode == "iota":
        yield f"iota_dimension={instruction.dimensions[0]}"
    elif opcode in _WITH_DIMENSIONS or (instruction.dimensions and opcode != "reshape"):
        yield f"dimensions={listed(instruction.dimensions)}"
    elif opcode == "fft":
        yield f"fft_type={_FFT_TYPES[instruction.fft_type]}"
    for field, value in instruction.ListFields():
        name = field.name
        if name in _PLAIN:
            yield f"{name}={'true' if value is True else checked_name(str(value))}"
        elif name in _LISTS:
            yield f"{name}={listed(value)}"
        elif name.endswith("_group_count") and value > 1:
            yield f"{name}={value}"
        elif name in _PRINTERS and (text := _PRINTERS[name](value)):
            yield text


def calls(opcode: str, callees: Sequence[str], *, has_predicate: bool) -> str:
    if opcode == "while":
        return f"condition={callees[1]}, body={callees[0]}"
    if opcode == "conditional" and has_predicate:
        return f"true_computation={callees[0]}, false_computation={callees[1]}"
    if opcode == "conditional":
        return f"branch_computations={listed(callees)}"
    if opcode == "select-and-scatter":
        return f"select={callees[0]}, scatter={callees[1]}"
    if opcode == "custom-call":
        return f"called_computations={listed(callees)}"
    return f"{'calls' if opcode == 'fusion' or opcode.startswith('async-') else 'to_apply'}={callees[0]}"


def metadata(fields: Any) -> str:
    parts = [f"{key}={quoted(text)}" for key in ("op_type", "op_name", "source_file") if (text := getattr(fields, key))]
    if fields.source_file:
        parts.append(f"source_line={fields.source_line}")
    if fields.frame:
        parts.append(f"stack_frame_id={fields.frame}")
    return f"metadata={{{' '.join(parts)}}}" if parts else ""


def setting(text: bytes) -> str:
    """XLA prints a dictionary as it is, and any other value as a string."""
    return b" ".join(text.split()).decode() if _DICTIONARY.fullmatch(text) else quoted(text)


def frontend(fields: Any) -> str:
    pairs = sorted(f"{quoted(entry.key.encode())[1:-1]}={setting(entry.value)}" for entry in fields.entries)
    return f"frontend_attributes={listed(pairs)}" if pairs else ""


def devices_in(sharding: Any) -> int:
    own = max(math.prod(sharding.tiles), math.prod(axis.size for axis in sharding.named.mesh.axes))
    return max([own, *map(devices_in, sharding.elements)])


def _sharding(sharding: Any) -> str:
    """Only a sharding that names its mesh's axes is of use."""
    axes = sharding.named.mesh.axes
    if not axes:
        return ""
    names = [f"'{quoted(axis.name.encode())[1:-1]}'" for axis in axes]
    mesh = ",".join(f"{name}={axis.size}" for name, axis in zip(names, axes, strict=True))
    dimensions = ", ".join(listed(names[axis.number] for axis in each.axes) for each in sharding.named.dimensions)
    return f"sharding={{mesh[{mesh}], {f'[{dimensions}]' if dimensions else 'replicated'}}}"


def _window(window: Any) -> str:
    dimensions = window.dimensions
    parts = ["size=" + "x".join(str(each.size) for each in dimensions)]
    if any(each.low or each.high for each in dimensions):
        parts.append("pad=" + "x".join(f"{each.low}_{each.high}" for each in dimensions))
    for name, usual in (("stride", 1), ("lhs_dilate", 1), ("rhs_dilate", 1), ("rhs_reversal", 0)):
        values = [int(getattr(each, name)) for each in dimensions]
        if set(values) != {usual}:
            parts.append(f"{name}={'x'.join(map(str, values))}")
    return f"window={{{' '.join(parts)}}}" if dimensions else ""


def _dim_labels(numbers: Any) -> str:
    def labels(letters: dict[int, str], spatial: Sequence[int]) -> str:
        letters |= {dimension: str(at) for at, dimension in enumerate(spatial)}
        return "".join(letters[dimension] for dimension in sorted(letters))

    image = labels({numbers.input_batch: "b", numbers.input_feature: "f"}, numbers.input_spatial)
    kernel = labels({numbers.kernel_input: "i", numbers.kernel_output: "o"}, numbers.kernel_spatial)
    result = labels({numbers.output_batch: "b", numbers.output_feature: "f"}, numbers.output_spatial)
    return f"dim_labels={image}_{kernel}->{result}"


def _dimension_numbers(numbers: Any) -> str:
    values = {field.name: getattr(numbers, field.name) for field in numbers.DESCRIPTOR.fields}
    return ", ".join(
        f"{name}={value if isinstance(value, int) else listed(value)}"
        for name, value in values.items()
        if value or "batch" not in name
    )


def _slice(dimensions: Any) -> str:
    return "slice={" + ", ".join(f"[{each.start}:{each.limit}:{each.stride}]" for each in dimensions) + "}"


def _padding(padding: Any) -> str:
    return "padding=" + "x".join(f"{each.low}_{each.high}_{each.interior}" for each in padding.dimensions)


def _target(name: str) -> str:
    return f"custom_call_target={quoted(name.encode())}"


_PRINTERS = {
    "custom_call_target": _target,
    "dim_labels": _dim_labels,
    "dot": _dimension_numbers,
    "frontend": frontend,
    "gather": _dimension_numbers,
    "padding": _padding,
    "scatter": _dimension_numbers,
    "sharding": _sharding,
    "slice": _slice,
    "window": _window,
}
