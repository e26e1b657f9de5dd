"""A framework wrote these words in op names, not its user. They reveal nothing private, and the causes read them."""

from __future__ import annotations

import re

from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.frameworks.names import CHUNK_LOOP

_WORDS = (
    # The frameworks' markers.
    "jit pjit pmap vmap jvp transpose main checkpoint remat remat2 rematted_computation eval_jaxpr closed_call "
    "custom_jvp_call custom_vjp_call shard_map cond while body scan _where gradient_tape gradients accumulator "
    "XLA_Args XLA_Retvals FakeParam StatelessIf If While StatelessWhile "
    # JAX's primitives.
    "abs add add_any and argmax argmin broadcast_in_dim cholesky clamp concatenate conv_general_dilated "
    "convert_element_type copy cos cumsum div dot_general dynamic_slice dynamic_update_slice eq erf erfc exp gather ge "
    "gt integer_pow iota le log log1p logistic lt max min mul ne neg not or pad pow random_bits reduce_max reduce_min "
    "reduce_sum reduce_window_max reduce_window_sum rem reshape rev rsqrt scatter scatter-add select_n "
    "sharding_constraint sin slice sort split sqrt square squeeze sub tanh threefry2x32 top_k "
    # TensorFlow's ops, under their default names.
    "Add AddN AddV2 BiasAdd BiasAddGrad Cast Conv2D Conv2DBackpropFilter Conv2DBackpropInput Cos Erf Erfc Exp GatherV2 "
    "MatMul matmul Max Maximum MaxPool Mean Minimum Mul Neg Pow Relu ReluGrad Reshape SelectV2 Sigmoid Sin Softmax Sub "
    "Sum Tanh TanhGrad TensorListPopBack TensorListPushBack TensorListSetItem TensorListGetItem Where strided_slice"
)
_OP_WORDS = frozenset([*_WORDS.split(), CHUNK_LOOP])
_BRANCH = re.compile(r"branch_\d{1,3}_fun")
# dense_1_grad_2: TensorFlow adds counters, and a mark for the gradient.
_SUFFIXES = re.compile(r"(.+?)((?:_\d{1,3})?(?:_grad(?:_\d{1,3})?)?)", re.S)
_MODULE_NAMES = {JAX: "jit_{}", TENSORFLOW: "a_inference_{}_0__.1"}


def users_part(word: str) -> tuple[str, str]:
    """Splits one scope or op into what the user chose and what the framework added. Either may be empty."""
    found = _SUFFIXES.fullmatch(word)
    if found is None or word in _OP_WORDS or found[1] in _OP_WORDS or _BRANCH.fullmatch(word):
        return "", word
    return found[1], found[2]


def module_name_for(function: str, framework: str | None) -> str:
    """Gives the name that the framework would give the module of this function."""
    return _MODULE_NAMES.get(framework or "", "{}").format(function)
