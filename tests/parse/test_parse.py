import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import SAMPLES

from hloscope.model.errors import FormatError
from hloscope.model.hlo import Source
from hloscope.parse.hlo import parse_module
from hloscope.parse.shapes import parse_shape

WIDTHS = {"pred": 1, "s4": 1, "u8": 1, "f8e4m3fn": 1, "bf16": 2, "f32": 4, "s64": 8, "c128": 16}


@st.composite
def array_shapes(draw):
    element = draw(st.sampled_from(sorted(WIDTHS)))
    dimensions = draw(st.lists(st.integers(0, 5000), max_size=5))
    bare = f"{element}[{','.join(draw(st.sampled_from(['', '<='])) + str(d) for d in dimensions)}]"
    order = ",".join(map(str, reversed(range(len(dimensions)))))
    layout = draw(
        st.sampled_from(["", f"{{{order}}}", f"{{{order}:T(8,128)(2,1)S(1)}}", f"{{{order}:P(s32[4]{{0}})}}"])
    )
    return bare + layout, bare, math.prod(dimensions) * WIDTHS[element]


def as_tuple(parts):
    printed = ", ".join("/*index=5*/" * (at == 5) + part[0] for at, part in enumerate(parts))
    return f"({printed})", f"({', '.join(part[1] for part in parts)})", sum(part[2] for part in parts)


@pytest.mark.slow
@given(st.recursive(array_shapes(), lambda inner: st.lists(inner, max_size=7).map(as_tuple)))
def test_any_printed_shape_gives_its_size_and_text(case):
    printed, bare, size_bytes = case
    shape = parse_shape(printed)
    assert (shape.text, shape.logical_bytes) == (bare, size_bytes)


@given(array_shapes(), st.data())
def test_a_tuple_cut_short_is_refused(array, data):
    printed = as_tuple([array, array])[0]
    with pytest.raises(FormatError):
        parse_shape(printed[: data.draw(st.integers(0, len(printed) - 1))])


@pytest.mark.parametrize(("text", "size_bytes"), [("s4[64,64]{1,0:E(4)}", 2048), ("token[]", 0), ("f32[?,2]", 0)])
def test_special_sizes(text, size_bytes):
    assert parse_shape(text).logical_bytes == size_bytes


def test_odd_instructions_parse():
    module = parse_module(
        r"""HloModule m, novel={a}

FileNames
1 "/app/caf\303\251.py"

FunctionNames
1 "f"

FileLocations
1 {file_name_id=1 function_name_id=1 line=7 end_line=7 column=1 end_column=2}

StackFrames
1 {file_location_id=1 parent_frame_id=1}
2 {file_location_id=1 parent_frame_id=2}

ENTRY main {
  p = (f32[2]{0:T(8)}, (s32[], s32[])) parameter(0)
  c = c64[] constant((1, 2))
  old = f32[2] novel-op(f32[2]{0:T(8,128)} %p#0, /*index=1*/c), metadata={op_name="a\"}b" stack_frame_id=2}, x={"y":{}}
  ROOT t = (s32[]) tuple(p#1#0)
} // main
"""
    )
    odd = module.entry.instructions["old"]
    assert (odd.opcode, odd.operands, odd.op_name, odd.location) == ("novel-op", ["p#0", "c"], 'a"}b', 2)
    assert module.entry.instructions["c"].literal == "(1, 2)"
    assert module.entry.root.operands == ["p#1#0"]
    assert [(frame.source, frame.parent) for frame in module.frames.values()] == [
        (Source("/app/café.py", 7), p) for p in (0, 1)
    ]


def test_a_bad_line_is_named():
    with pytest.raises(FormatError, match="m.txt, line 5: expected an instruction"):
        _ = parse_module("HloModule m\n\nENTRY e {\n  p = f32[] parameter(0)\n  nonsense\n}\n", "m.txt").entry


@pytest.mark.parametrize(
    ("printed", "op_name"), [(r"a\"b\" c", 'a"b" c'), (r"a\\", "a\\"), (r"a\"} b", 'a"} b'), (r"x[\'w\']", "x['w']")]
)
def test_escapes_in_an_op_name_do_not_hide_what_follows_it(printed, op_name):
    line = f'  ROOT %x = f32[] parameter(0), metadata={{op_name="{printed}" stack_frame_id=7}}'
    root = parse_module(f"HloModule m\n\nENTRY %main {{\n{line}\n}}\n").entry.root
    assert (root.op_name, root.location) == (op_name, 7)


@pytest.mark.parametrize("dump", ["gpu8_replicated_adam", "tf_cond_residuals"])
def test_one_output_is_read_as_the_whole_computation_gives_it(dump):
    (file,) = (SAMPLES / dump).glob("*after_optimizations.txt")
    whole, lazy = (parse_module(file.read_text()) for _ in range(2))
    tuples = [c for c in whole.computations.values() if c.root.opcode == "tuple" and len(c.root.operands) <= 5]
    assert tuples
    for computation in tuples:
        for position, operand in enumerate(computation.root.operands):
            assert lazy.output(computation.name, position) == computation.instructions.get(operand)
    assert len(lazy.computations._parsed) < len(tuples)
