"""The sample dumps, what is known about them from other sources, and ways to alter a copy."""

import json
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SAMPLES = ROOT / "sample_dumps"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
MIB = 1 << 20


def having(key):
    return [name for name, expected in EXPECTED.items() if key in expected]


def file_of(folder, suffix):
    (found,) = Path(folder).glob(f"*{suffix}")
    return found


def replace_in(folder, old, new):
    changed = 0
    for file in Path(folder).glob("*.txt"):
        text = file.read_text()
        changed += text.count(old)
        file.write_text(text.replace(old, new))
    assert changed


HOSTILE = '=[bold red]</script><b>$\\\\frac{$ {{x}} \\"q\\" \\\\N &amp; \\033[31m \\346\\227\\245'
"""As HLO text escapes it."""


def make_hostile(folder):
    """For a copy of gpu_fusion_fan_in: names that would be markup in one output or another."""
    replace_in(folder, "/myapp/src/jax_cases.py", HOSTILE.replace("/", "|") + ".py")
    replace_in(folder, "jit(fusion_fan_in)/tanh", HOSTILE + "/tanh" + HOSTILE.replace("/", "|"))
    return folder
