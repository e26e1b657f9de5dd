"""A command for `hloscope run`, with all that the user has asked of it."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from hloscope.dumps.record import Json
from hloscope.dumps.streams import text_blocks
from hloscope.model.log import Incident
from hloscope.model.script import ScriptOptions
from hloscope.model.targets import Target
from hloscope.parse.logs.reading import parse_log
from hloscope.runtime.progress import ON_TERMINAL
from hloscope.runtime.script.command import Outcome, run_command
from hloscope.runtime.script.environment import on_cpu_for

Say = Callable[[str], None]
Reports = Mapping[str, Json]


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    directory: str
    module_re: str | None = None
    limit_bytes: int | None = None
    eager_steps: int = 0
    """0 leaves eager mode unmeasured."""
    stdout_to_stderr: bool = False
    target: Target | None = None
    """With one, the command runs on the CPU."""
    stop_after_steps: int = 0
    """The command is ended once a training step has been called so often. 0 lets it run to its end."""
    script: ScriptOptions | None = None
    """With these, hloscope rewrites or plans the programs inside the command's processes."""

    @property
    def is_dry(self) -> bool:
        return self.script is not None and self.script.is_dry

    def run(
        self, changes: Mapping[str, str], *, stdout_to_stderr: bool, on_start: Callable[[], None] | None = None
    ) -> Outcome:
        on_cpu = on_cpu_for(self.target) if self.target or self.is_dry else {}
        shown = {ON_TERMINAL: "1"} if self.script and sys.stderr.isatty() else {}
        every = {**changes, **on_cpu, **shown}
        return run_command(self.command, every, stdout_to_stderr=stdout_to_stderr, on_start=on_start)


def out_of_memory_errors(outcome: Outcome) -> list[Incident]:
    if outcome.status == 0:
        return []
    return parse_log(text_blocks(io.BytesIO(outcome.error_text.encode()), "the command's errors", []))[0]
