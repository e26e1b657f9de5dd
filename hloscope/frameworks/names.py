"""Takes op and module names apart. The frameworks' spellings do not clash, so these functions read them all."""

from __future__ import annotations

import re
from functools import lru_cache

CHUNK_LOOP = "hloscope_chunks"
"""The loops that `shrink` adds have this name scope."""
JIT_SCOPES = ("jit(", "pjit(", "pmap(")
# dot_general[dimension_numbers=(((1,), (0,)), ((), ())) precision=None]
OP_PARAMETERS = re.compile(r"\[\w+=.*")
# a_inference_one_step_on_data_1243__XlaMustCompile_true_config_proto_1356_executor_type_1116_.29
_TF_MODULE = re.compile(r"a_inference_(.+?)_\d+__(?:XlaMustCompile.*|\.\d+)?$")
_NUMPY_NAMES = {"mul": "multiply", "sub": "subtract", "div": "true_divide", "neg": "negative", "dot_general": "matmul"}
_WRAPPER = re.compile(r"\b(?:transpose|jvp|vmap|p?jit|pmap)\(|\)")
_PLUMBING = frozenset(
    {"", "main", "gradient_tape", "gradients", "eval_jaxpr", "closed_call", "XLA_Args", "XLA_Retvals", CHUNK_LOOP}
)
_STRUCTURE = re.compile(
    r"(?:cond|while)(?:_\d+)?|body|branch_\d+_fun|checkpoint|rematted_computation|_.*|.*->.*|dynamic_.*"
)


def is_named_after(function: str, op_name: str) -> bool:
    """Tells whether `function` is the framework's own name for the op."""
    return function in (primitive(op_name), _NUMPY_NAMES.get(primitive(op_name)))


def is_module_named(module_name: str, typed: str) -> bool:
    """Tells whether `typed` is the module's whole name, with or without what the framework added."""
    return typed in (module_name, short_module_name(module_name), module_name.removeprefix("jit_"))


def is_module_in_log(module_name: str, logged: str) -> bool:
    """TensorFlow's logs give only the start of a module's name, up to two underscores."""
    return module_name == logged or (logged.endswith("__") and module_name.startswith(logged))


def short_module_name(name: str) -> str:
    found = _TF_MODULE.match(name)
    return found[1] if found else name


def function_name(module_name: str) -> str:
    """Names the Python function that a module was compiled from."""
    return re.sub(r"^(?:p?jit|pmap)_", "", short_module_name(module_name))


def plain_op_name(op_name: str) -> str:
    """Gives one op's name, less the parameter list that older JAX appends. Merged ops are joined by ";"."""
    name = op_name.partition(";")[0]
    return OP_PARAMETERS.sub("", name) if "=" in name else name


def without_function(op_name: str) -> str:
    """Gives the plain name, less the compiled function's own, which JAX puts first."""
    name = plain_op_name(op_name)
    return name.partition("/")[2] if name.startswith(JIT_SCOPES) else name


@lru_cache(maxsize=1 << 14)
def primitive(op_name: str) -> str:
    return plain_op_name(op_name).rpartition("/")[2]


def op_family(op_name: str) -> str:
    """Gives the primitive without TensorFlow's counter, so that MatMul_1 and MatMul_2 are alike."""
    return re.sub(r"(_\d+)+$", "", primitive(op_name))


def scope_path(op_name: str) -> list[str]:
    """Gives the name scopes and then the op, with the transformations' wrappers taken off."""
    path: list[str] = []
    for part in without_function(op_name).split("/"):
        bare = _WRAPPER.sub("", part)
        if bare not in _PLUMBING and path[-1:] != [bare]:
            path.append(bare)
    return path


def named_scopes(op_name: str) -> list[str]:
    """Gives the scopes that the user or a layer named, without those of control flow and of the framework itself."""
    return [part for part in scope_path(op_name)[:-1] if not _STRUCTURE.fullmatch(part)]


def argument_root(op_name: str) -> str:
    """Names the parameter that a leaf belongs to, which is "params" for JAX's "params['dense']['kernel']"."""
    return op_name.partition("[")[0]


def is_in_replica(op_name: str, number: int) -> bool:
    """TensorFlow's `strategy.run` traces each replica after the first in a name scope of its own."""
    return f"replica_{number}" in op_name.split("/")
