"""The examples of docs/problems.md, as programs."""

import re
from dataclasses import dataclass
from pathlib import Path

PAGE = Path(__file__).resolve().parent.parent / "docs" / "problems.md"


@dataclass(frozen=True)
class Example:
    cause: str
    framework: str
    needs: str
    code: str

    def __str__(self):
        return f"{self.cause}-{self.framework}"

    def build(self, fixed):
        """The function and its arguments."""
        scope = {}
        exec(compile(self.code, str(PAGE), "exec"), scope)
        return scope["example"](fixed)


def examples():
    text, preambles, found = PAGE.read_text(), {}, []
    for block in re.finditer(r"```python\n# (JAX|TensorFlow),? ?(.*)\n((?:.*\n)*?)```", text):
        framework, needs, code = block.groups()
        if needs == "preamble":
            preambles[framework] = code
        else:
            cause = re.findall(r"^## (\w+)", text[: block.start()], re.M)[-1]
            found.append(Example(cause, framework, needs, preambles[framework] + code))
    return found
