"""Which backend compiled a module, for files whose names do not say."""

from __future__ import annotations

import re

# Only attributes count. Inside an op's or a file's name, the quotes and braces of these marks would be escaped.
_MARKS = {
    # f32[8,128]{1,0:T(8,128)}
    "tpu": re.compile(r'\]\{[\d,]*:T\(|custom_call_target="tpu_'),
    # custom_call_target="__cublas$gemm", backend_config={"operation_queue_id":"0"}
    "gpu": re.compile(
        r'custom_call_target="(?:__cublas|__cudnn|__cub\$|__gpu\$|(?:cu|hip)(?:solver|blas|sparse|dnn)?_|mosaic_gpu)'
        r'|"operation_queue_id":|"fusion_backend_config":|fingerprint_before_lhs="'
    ),
    # backend_config={"outer_dimension_partitions":["2"]}
    "cpu": re.compile(
        r'custom_call_target="(?:__onednn|lapack_)|"outer_dimension_partitions":|"kind":"__[xy]nn_fusion'
    ),
}


def backend_in(text: str) -> str | None:
    """Tells the backend by its marks in HLO text, and returns None if there are none."""
    return next((backend for backend, mark in _MARKS.items() if mark.search(text)), None)
