"""The second process that the command line uses for the eager estimate."""

import os
import signal
import subprocess
import sys

import pytest
from samples import SAMPLES

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores"
)

START = """
import os, signal, sys, time
from hloscope.analysis.opening import background
from hloscope.cli.main import main
from hloscope.dumps.find import find_modules
background._WORTH_A_PROCESS_BYTES = 0
"""


def run(script):
    """Returns only once every process has closed the output."""
    command = [sys.executable, "-c", START + script, SAMPLES / "gpu_healthy"]
    return subprocess.run(command, capture_output=True, text=True, timeout=50)


def test_the_second_process_ends_when_the_command_is_killed():
    done = run("""
background.estimate_eager = lambda *_: time.sleep(100)
assert background.start_study(find_modules(sys.argv[1])[0], background.Record())
os.kill(os.getpid(), signal.SIGKILL)
""")
    assert (done.returncode, done.stderr) == (-signal.SIGKILL, "")


def test_the_command_makes_the_estimate_itself_if_the_second_process_dies():
    explain = "main(['explain', sys.argv[1], '--json'])"
    done = run(f"background.estimate_eager = lambda *_: os._exit(1)\n{explain}")
    assert '"kind": "estimated"' in done.stdout
    assert (done.stdout, done.stderr) == (run(explain).stdout, "")


def test_the_first_process_leaves_the_unoptimised_instructions_to_the_second():
    done = run("""
from hloscope.analysis.opening.paths import choose_module, explain_choice
choice = choose_module(sys.argv[1])
explanation = explain_choice(choice, elsewhere=background.start_study(choice.files, background.Record()))
print(explanation.eager.kind, len(explanation.dump.unoptimised.computations._parsed))
""")
    assert done.stdout == "estimated 0\n", done.stderr
