"""What the tests of Keras and TensorFlow share."""

import os
import re
import runpy

import numpy
from samples import ROOT

_LEAST_CHANGE = 1e-2
"""A bias before a normalization changes by rounding alone, so it is compared with this, which is half a step."""


def seeds(*quick):
    """HLOSCOPE_SEEDS is a count, or a range such as 100:200."""
    return range(*map(int, os.environ["HLOSCOPE_SEEDS"].split(":"))) if "HLOSCOPE_SEEDS" in os.environ else quick


def run_examples(page, folder):
    """Runs a page's Python blocks as one script, and gives its names. AutoGraph needs the source to be in a file."""
    script = folder / "examples.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)))
    return runpy.run_path(str(script))


def values(variables):
    return [numpy.array(variable.numpy(), "float64") for variable in variables]


def assert_trained_alike(names, starts, wanted, found, tolerance):
    """Each variable's change is compared with the size of that change, not with the variable's own size."""
    for name, start, a, b in zip(names, starts, wanted, found, strict=True):
        assert numpy.isfinite(a).all(), name
        allowed = tolerance * (numpy.linalg.norm(a - start) + _LEAST_CHANGE) + 1e-6 * numpy.linalg.norm(start)
        assert numpy.linalg.norm(a - b) <= allowed, name
