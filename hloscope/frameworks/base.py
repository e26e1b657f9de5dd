"""These are the questions about a framework's ops, with the answers for a module whose framework is not known."""

from __future__ import annotations

from enum import Enum, auto

from hloscope.frameworks.layer_names import layer_scopes
from hloscope.model.hlo import Instruction, Module, Source
from hloscope.model.roles import LayerPath

JAX, TENSORFLOW = "jax", "tensorflow"
"""JSON and `Analysis.framework` give these names."""


class Phase(Enum):
    """The part of a training step that an op's name puts it in."""

    UNMARKED = auto()
    """The op lies outside any gradient, or its name does not say."""
    FORWARD = auto()
    BACKWARD = auto()
    RECOMPUTED = auto()
    """The op is forward work that a checkpoint does again during the backward pass."""
    UPDATE = auto()


BACKWARD_PASS = (Phase.BACKWARD, Phase.RECOMPUTED)


class Kind(Enum):
    """A kind is what the user's op was, whichever instructions it became."""

    OTHER = auto()
    MATMUL = auto()
    LOOP = auto()
    SELECT = auto()
    """A conditional becomes this select when it is batched."""
    COMBINE = auto()
    """The op is elementwise and has two operands."""
    SUM_OF_MANY = auto()
    """The op takes all its terms together, even in eager mode."""
    RANDOM = auto()
    EMPTY_STACK = auto()
    """A loop will push each trip's value onto this."""
    STACK_ACCESS = auto()
    PLACEHOLDER = auto()
    """These zeros stand in for a value that only another branch makes."""
    BOUNDARY = auto()
    """This is no op, but the name that all arguments or all results share."""


class Framework:
    """A subclass for each framework overrides what its names reveal."""

    name: str | None = None
    telltales: tuple[str, ...] = ()
    """Only this framework has these in its module names, op names and paths."""
    has_unique_op_names = False
    """If true, all instructions of one name in a computation are one op."""
    skips_needless_casts = False
    """If true, a cast in eager mode to the type that an array already has returns that array."""
    keeps_untraced_residuals = False
    """If true, the tape in eager mode holds copies and zeros that tracing removes."""
    scans_by_slicing = False
    """If true, an eager loop slices its inputs out of whole arrays, and concatenates its outputs at the end."""
    updates_whole_trees = False
    """If true, an optimizer takes each of its stages over all weights, and not each weight through all stages."""

    def made(self, module: Module) -> bool:
        return False

    def phase(self, op_name: str) -> Phase:
        return Phase.UNMARKED

    def kind(self, op_name: str) -> Kind:
        return Kind.OTHER

    def is_backward(self, op_name: str) -> bool:
        return self.phase(op_name) in BACKWARD_PASS

    def is_differentiated_backward(self, op_name: str) -> bool:
        """Says whether an op of a backward pass is differentiated in its turn, as for a second derivative."""
        return False

    def tapes_operands(self, op_name: str) -> bool:
        """Says whether, in eager mode, the tape records an op's operands even if no gradient reads their values."""
        return False

    def layers(self, op_name: str) -> LayerPath:
        """Gives the layers that an op lies in, as far as name scopes show them."""
        return layer_scopes(op_name, has_op_scopes=False)

    def is_batched(self, op_name: str) -> bool:
        return False

    def is_in_inner_function(self, op_name: str) -> bool:
        """Tells whether the op lies in a function that was traced on its own, as most of JAX's own are."""
        return False

    def is_in_loop(self, op_name: str) -> bool:
        return False

    def names_a_stack(self, op_name: str) -> bool:
        """Tells whether the name alone shows a loop's stack for the backward pass, as it must in a log."""
        return self.kind(op_name) is Kind.EMPTY_STACK

    def hides_transformations(self, module: Module) -> bool:
        """Tells whether backward and batched ops may go unmarked in this module."""
        return False

    def name_in_call(self, call_name: str, op_name: str) -> str:
        """Gives the full name of an op in a called function."""
        return op_name

    def lowers_one_op(self, computation: str) -> bool:
        """Says whether a called computation is only the lowering of one op, which eager mode runs as one kernel."""
        return False

    def is_free_in_eager_mode(self, instruction: Instruction) -> bool:
        """Tells whether a broadcast or a reshape is only an artefact of lowering, or a view."""
        return False

    def is_added_by_loop(self, push: Source | None, loop: Source | None, *, is_read_back: bool) -> bool:
        """Tells whether a write into a stack is the loop's own way to collect results, which eager mode lacks."""
        return True

    def forward_op_of(self, op_name: str) -> str | None:
        """For an added op with a useless source line, names the user's op or scope that it serves."""
        return None
