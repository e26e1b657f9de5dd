"""Why does this XLA program need so much memory, and what should I change?

`__all__` is the whole public API. Everything else is private and free to change.
Names are imported on first use, so that the command line starts at once.
"""

TYPE_CHECKING = False  # importing `typing` would double the start-up time of `hloscope --help`
if TYPE_CHECKING:
    from hloscope.api.analysis import Analysis, load
    from hloscope.api.diffing import diff
    from hloscope.api.finding import Finding
    from hloscope.api.fitting import fit, trials
    from hloscope.api.following import shrinking
    from hloscope.api.functions import analyze, capture, compare
    from hloscope.api.logs import read_log
    from hloscope.api.recomputing import recompute
    from hloscope.api.scanning import scan
    from hloscope.api.sharing import share
    from hloscope.api.shrinking import shrink
    from hloscope.api.targets import target
    from hloscope.model.errors import HloscopeError

__version__ = "0.3.0"
__all__ = [
    "Analysis",
    "Finding",
    "HloscopeError",
    "analyze",
    "capture",
    "compare",
    "diff",
    "fit",
    "load",
    "read_log",
    "recompute",
    "scan",
    "share",
    "shrink",
    "shrinking",
    "target",
    "trials",
]

_HOMES = {
    "Analysis": "api.analysis",
    "Finding": "api.finding",
    "HloscopeError": "model.errors",
    "analyze": "api.functions",
    "capture": "api.functions",
    "compare": "api.functions",
    "diff": "api.diffing",
    "fit": "api.fitting",
    "load": "api.analysis",
    "read_log": "api.logs",
    "recompute": "api.recomputing",
    "scan": "api.scanning",
    "shrink": "api.shrinking",
    "shrinking": "api.following",
    "share": "api.sharing",
    "target": "api.targets",
    "trials": "api.fitting",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'hloscope' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"hloscope.{_HOMES[name]}"), name)


def load_ipython_extension(shell: object) -> None:
    """Called by `%load_ext hloscope`."""
    from hloscope.api.magic import register

    register(shell)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
