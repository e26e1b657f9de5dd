"""TensorFlow's private parts that the edits need. It has no public way to change how an op is differentiated."""

from __future__ import annotations

from hloscope.model.errors import HloscopeError

try:
    from tensorflow.python.autograph.impl.api import autograph_artifact
    from tensorflow.python.client.device_lib import list_local_devices
    from tensorflow.python.eager.polymorphic_function.autograph_util import py_func_from_autograph
    from tensorflow.python.eager.polymorphic_function.function_type_utils import canonicalize_function_inputs
    from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
    from tensorflow.python.eager.record import could_possibly_record
    from tensorflow.python.framework import op_def_registry
    from tensorflow.python.framework.auto_control_deps_utils import get_read_write_resource_inputs
    from tensorflow.python.ops import cond_v2, gen_random_ops, while_v2
    from tensorflow.python.ops.cond_v2 import _CondGradFuncGraph as BranchGradientGraph
    from tensorflow.python.ops.handle_data_util import copy_handle_data
    from tensorflow.python.ops.resource_variable_ops import get_eager_safe_handle_data
    from tensorflow.python.ops.while_v2 import _WhileBodyGradFuncGraph as BodyGradientGraph
    from tensorflow.python.util import tf_stack
except ImportError as error:
    raise HloscopeError(
        f"shrink() cannot rewrite a function in this version of TensorFlow ({error}). It is tested with 2.22. "
        "analyze() names the remedies, to apply by hand."
    ) from error

__all__ = [
    "BodyGradientGraph",
    "BranchGradientGraph",
    "Function",
    "autograph_artifact",
    "canonicalize_function_inputs",
    "cond_v2",
    "copy_handle_data",
    "could_possibly_record",
    "gen_random_ops",
    "get_eager_safe_handle_data",
    "get_read_write_resource_inputs",
    "list_local_devices",
    "op_def_registry",
    "py_func_from_autograph",
    "tf_stack",
    "while_v2",
]
