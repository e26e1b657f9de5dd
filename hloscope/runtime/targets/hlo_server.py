"""The child of `CompilerProcess`: python -m hloscope.runtime.targets.hlo_server

Standard input has one JSON object on each line. The first is {"backend", "target"}, where the target is null for the
local device. The others are requests: {"text", "directory", "xla", "replicas"} for HLO text, or {"stablehlo",
"devices"} for a lowered function, with its module and compile options in base 64 and its positions among the devices.
Each gets a line {"problem"} on standard output, which is null if all went well.
"""

from __future__ import annotations

import base64
import json
import os
import signal
import sys
import threading
import time
from typing import Any

import jax

from hloscope.model.errors import HloscopeError
from hloscope.model.targets import Target
from hloscope.runtime.jax.private.functions import compile_serialised
from hloscope.runtime.repro import compile_hlo, stablehlo_of
from hloscope.runtime.targets.absent_devices import devices_of

_SMALLEST_MODULE = "HloModule m\nENTRY e { ROOT p = f32[] parameter(0) }"
_LONGEST_PROBLEM = 300  # XLA's errors go on to print whole instructions


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler would wait for XLA to finish
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    with open(os.dup(1), "w", encoding="utf-8") as answers:
        os.dup2(2, 1)  # what a library prints is no answer

        def answer(problem: str | None) -> None:
            print(json.dumps({"problem": problem}), file=answers, flush=True)

        try:
            devices = _devices(**json.loads(sys.stdin.readline()))
        except (HloscopeError, SystemExit) as error:  # SystemExit: this JAX cannot parse HLO text
            return answer(str(error))
        answer(None)
        for line in sys.stdin:
            answer(_serve(json.loads(line), devices))
    return None


def _end_with(parent: int) -> None:
    """Ends this process when its parent is gone.

    A parent that is killed cannot end a compilation, which may take hours.
    """
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _devices(backend: str, target: dict[str, Any] | None) -> list[Any]:
    if target:
        return devices_of(Target(**target, device=None))
    try:
        devices = [jax.devices(backend)[0]]
    except RuntimeError:
        raise HloscopeError(f"no {backend} is at hand") from None
    stablehlo_of(_SMALLEST_MODULE)
    return devices


def _serve(request: dict[str, Any], devices: list[Any]) -> str | None:
    try:
        if "stablehlo" in request:
            module, options = map(base64.b64decode, request["stablehlo"])
            compile_serialised(module, options, [devices[position] for position in request["devices"]])
        else:
            compile_hlo(request["text"], devices, request["directory"], request["xla"].items(), request["replicas"])
    except (Exception, SystemExit) as error:
        return " ".join(str(error).split())[:_LONGEST_PROBLEM] or type(error).__name__
    return None


if __name__ == "__main__":
    main()
