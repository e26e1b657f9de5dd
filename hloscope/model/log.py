"""What an out-of-memory log states."""

from __future__ import annotations

from dataclasses import dataclass, field

from hloscope.model.hlo import Source


@dataclass(frozen=True)
class LogBuffer:
    """One entry of a log's list. The entries need not be live together."""

    bytes: int
    shape: str
    source: Source | None = None
    op_name: str = ""
    unpadded_bytes: int | None = None
    is_argument: bool = False


@dataclass
class Incident:
    """The facts about one failure, gathered from all its printings. Sizes may have been printed rounded."""

    requested_bytes: int | None = None
    rounding_bytes: int = 0
    """The true request may be this far from `requested_bytes`."""
    module: str | None = None
    marks: set[str] = field(default_factory=set)
    """The marks say what the log showed.

    The kinds of error are request, tensor, autotuning, driver, on_chip, tpu_compile, tpu_run, host_copy, fft, unlisted
    (in an unknown wording), and refused (by the driver, with no failed request after it). The details are pinned,
    unified, after_refusal, at_start, may_grow, scoped, one_allocation, window, estimated and last_graph. A printing may
    be raised, summary (with no error above it) or cut.
    """
    sizes: dict[str, int] = field(default_factory=dict)
    """The sizes are bytes, by name.

    The pool has limit, announced (at the start), pool (taken so far), in_use, most_in_use, free and largest_free. The
    card has card and card_free. The plan has parameter, constant, output, donated, temp, total, usage, padded,
    unpadded, tensor_core and sparse_core. Warnings give reduced_to and arguments_and_results. A library has
    scratch_limit.
    """
    bar: str = ""
    memory_space: str = ""
    """The space is named as in the log, and is empty for a device's main memory."""
    client: str = ""
    """The client is what drives XLA, if the log shows it: alphafold, elixir, julia, torch, jax or tensorflow."""
    buffers: list[LogBuffer] = field(default_factory=list)
    holders: dict[str, int] = field(default_factory=dict)
    """These are the bytes in use, by the executable that made them."""
    frames: list[Source] = field(default_factory=list)
    """These are the traceback's frames, outermost first."""
    quote: str = ""
    """This is the log's own line, if its wording is unknown."""

    @property
    def space(self) -> str:
        """Returns "device", "host", or "vmem", which stands for every small memory on the chip."""
        return {"": "device", "hbm": "device", "host": "host"}.get(self.memory_space, "vmem")

    @property
    def needed_bytes(self) -> int:
        """Returns the least that the program needs. The parts count where the total is cut off."""
        stated = (self.sizes.get(name, 0) for name in ("total", "parameter", "output", "temp"))
        return max(self.requested_bytes or 0, *stated)


@dataclass
class Hint:
    """A warning, with how often it appeared and the size that its last printing gave."""

    kind: str
    count: int = 0
    size_bytes: int | None = None
