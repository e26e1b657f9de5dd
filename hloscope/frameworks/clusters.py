"""The names that TensorFlow's autoclustering gives to the pieces of a step."""

from __future__ import annotations

import re

# cluster_12__XlaCompiledKernel_true__XlaHasReferenceVars_false__XlaNumConstantArgs_0__XlaNumResourceArgs_1_.1
# With --tf_xla_deterministic_cluster_names, the graph's fingerprint comes first: cluster_9437120581_12__Xla...
_CLUSTER = re.compile(r"cluster_\d+(?:_\d+)*(?=__|_?\.\d|$)")


def cluster_of(module_name: str) -> str | None:
    """Names the cluster if autoclustering made the module. A cluster keeps its name when compiled for a new shape."""
    found = _CLUSTER.match(module_name)
    return found[0] if found else None
