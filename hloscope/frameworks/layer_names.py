"""Reads layers out of an op's name scopes, and out of the path of a weight in its tree."""

from __future__ import annotations

import re
from functools import lru_cache

from hloscope.frameworks.names import CHUNK_LOOP, without_function
from hloscope.model.roles import LayerPath, Role

# jit(_var), vmap(jit(relu)): a function, not a layer
_INNER_FUNCTION = re.compile(r"\bp?jit\([^()]*\)")
_WRAPPER = re.compile(r"\b(?:transpose|jvp|vmap|pmap)\(|\)")
_NO_LAYER = re.compile(
    r"|main|gradient_tape|gradients|eval_jaxpr|closed_call|core_call|custom_[jv][vj]p_call\w*|shard_map|checkpoint|remat\d?"
    r"|rematted_computation|(?:cond|while)(?:_\d+)?|body|branch_\d+_fun|.*->.*|.*\.(?:_|<lambda>).*|eqx\..*|.*_grad(?:_\d+)?"
    rf"|{CHUNK_LOOP}(?:_\d+)?"
)
# TensorFlow's composite ops open scopes too, under the names of their functions.
_TF_OP_SCOPE = re.compile(
    r"(?:moments|batchnorm|stateless_\w+|convolution|einsum|matmul|add|sub|mul|truediv|div_no_nan|transpose|split"
    r"|concat|stack|unstack|strided_slice|zeros|ones|zeros_like|ones_like|random_\w+|reduce_\w+|clip_by_\w+|l2_normalize"
    r"|\w*softmax_cross_entropy\w*|logistic_loss|embedding_lookup|boolean_mask|one_hot|meshgrid|linspace"
    r"|Tensordot|Gelu|Reduce\w+|Sparse\w+WithLogits|Repeat|Trace)(?:_\d+)?"
)
# A layer's name is in lower case, and only the model's own may be capitalised, so other such scopes are ops.
_TF_INNER_OP = re.compile(r"[A-Z]\w*")
# Layers have these names too, but not outside a model.
_TF_OUTER_OP = re.compile(r"(?:dropout|norm|normalize)(?:_\d+)?")
# params['layers'][3]['up'].value, model.layers[3].weight, or from Keras, sequential/dense/kernel
_KEY = re.compile(r"\[(\d+)\]|\['([^']*)'\]|([^\[\]./']+)")
# args[1]['up'], or from eqx.filter_jit, dynamic_nodonate['rest'][0]
_PACKED = re.compile(r"(?:\w*args|dynamic_(?:no)?donate)(?:\[\\?'rest\\?'\])?\[[^\]]*\]")
_WRAPPED_ARRAY = ("value", "raw_value")
_WEIGHT_WORDS = (
    "params?|weights?|kernel|bias|embeddings?|model|variables|batch_stats|gamma|beta|moving_(?:mean|variance)"
    "|frozen|pretrained"
)
# Only a TensorFlow variable's name ends in :0.
_HINTS = (
    (Role.OPTIMIZER_STATE, re.compile(r"\b(?:opt|opt_state|optim\w*|mu|nu|\w*momentum|\w*velocity|ema\w*)\b")),
    (Role.WEIGHTS, re.compile(rf"(?:\b|_)(?:{_WEIGHT_WORDS})\b|:0$")),
    (Role.INPUTS, re.compile(r"^(?:x|xs|y|ys|batch|inputs?|labels?|tokens|data|images?)\b")),
)


def layer_scopes(op_name: str, *, has_op_scopes: bool) -> LayerPath:
    """`has_op_scopes` is for TensorFlow, where a composite op's parts lie in a scope of the op's name."""
    return _layers_in(op_name.partition(";")[0].partition("[")[0].rpartition("/")[0], has_op_scopes)


@lru_cache(maxsize=1 << 14)
def _layers_in(scopes: str, has_op_scopes: bool) -> LayerPath:
    path: list[str] = []
    for part in _WRAPPER.sub("", _INNER_FUNCTION.sub("", without_function(scopes))).split("/"):
        if has_op_scopes and (_TF_OP_SCOPE.fullmatch(part) or (_TF_INNER_OP if path else _TF_OUTER_OP).fullmatch(part)):
            break
        if not _NO_LAYER.fullmatch(part) and path[-1:] != [part]:
            path.append(part)
    return tuple(path)


def weight_keys(name: str) -> LayerPath:
    """A position joins the key before it: ("params", "layers[3]", "up")."""
    keys: list[str] = []
    for position, quoted, bare in _KEY.findall(name):
        if position and keys:
            keys[-1] += f"[{position}]"
        else:
            keys.append(position or quoted or bare)
    return tuple(keys[:-1] if keys[1:] and keys[-1] in _WRAPPED_ARRAY else keys)


def root_name(name: str) -> str:
    """Names the argument that a leaf belongs to, which is "params" for params['up']."""
    return re.split(r"[\[./]", name)[0]


def tree_name(name: str) -> str:
    """Names the user's own argument that a leaf belongs to, also where a wrapper has packed all of them into one."""
    packed = _PACKED.match(name)
    return packed[0] if packed else root_name(name)


def role_suggested_by(argument_name: str) -> Role | None:
    return next((role for role, hint in _HINTS if hint.search(argument_name)), None)


def is_layer_call(function: str) -> bool:
    """Tells whether a stack frame is a layer being applied."""
    return function.rpartition(".")[2] in ("__call__", "call")
