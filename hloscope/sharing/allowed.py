"""All that an anonymised dump may say in XLA's words. Whatever is not listed is renamed or dropped.

The frameworks' words, which may stay in op names, are in frameworks/op_words.py.
"""

from __future__ import annotations

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


CALLEE_KEYS = _words(
    "calls to_apply condition body true_computation false_computation branch_computations select scatter "
    "called_computations"
)
# The values of these keys hold numbers, punctuation and VALUE_WORDS only.
PLAIN_KEYS = _words(
    "algorithm batch_group_count channel_id collapsed_slice_dims delta dimensions direction distribution "
    "dynamic_slice_sizes exponent_bits feature_group_count feature_index fft_length fft_type index index_vector_dim "
    "indices_are_sorted input_batching_dims inserted_window_dims iota_dimension is_stable k kind largest left_side "
    "lhs_batch_dims lhs_contracting_dims lower mantissa_bits offset_dims operand_batching_dims operand_precision "
    "padding replica_groups rhs_batch_dims rhs_contracting_dims scatter_dims_to_operand_dims "
    "scatter_indices_batching_dims sharding slice slice_sizes source_target_pairs start_index_map "
    "start_indices_batching_dims transpose_a type unique_indices unit_diagonal update_window_dims "
    "use_global_device_ids window "
    "allow_spmd_sharding_propagation_to_output allow_spmd_sharding_propagation_to_parameters "
    "is_scheduled num_partitions replica_count input_output_alias buffer_donor"
)
VALUE_WORDS = _words(
    "true false x T size pad stride lhs rhs dilate reversal EQ NE LT LE GT GE TOTALORDER FLOAT SIGNED UNSIGNED kLoop "
    "kInput kOutput kCustom default high highest rng uniform normal philox three fry FFT IFFT RFFT IRFFT NO TRANSPOSE "
    "ADJOINT devices replicated replicate last tile dim dims maximal device manual mesh may must alias"
)
DIMENSION_LABELS = re.compile(r"[bfio\d]{1,12}_[bfio\d]{1,12}->[bfio\d]{1,12}")
LAYOUT = re.compile(r"\{[\d,]*(?::(?:[TLESM]|SC)(?:\([\d,*:]*\))+)?(?:(?:[TLESM]|SC)(?:\([\d,*:]*\))+)*\}")
ELEMENT_TYPE = re.compile(r"pred|token|opaque|bf16|[sufc]\d{1,3}|f\de\dm\d(?:b11)?(?:fn)?(?:uz|u)?")
# These targets are the libraries that XLA itself calls.
LIBRARY_TARGET = re.compile(
    r"__cublas\$(?:gemm|lt\$matmul(?:\$f8)?|triangularSolve)|__onednn\$(?:matmul|softmax|layernorm|convolution)"
    r"|__cudnn\$(?:conv(?:Forward|BackwardInput|BackwardFilter|BiasActivationForward)|fmhaSoftmax(?:Backward)?|norm)"
    r"|__cub\$DeviceRadixSort|Sharding|SPMDFullToShardShape|SPMDShardToFullShape|xla\.sdy\.FuncResultSharding"
    r"|annotate_device_placement|AllocateBuffer|ConcatBitcast|Cholesky|TopK|GetRngSeed|PadToStatic|SliceToDynamic"
)
# These constants say nothing about anyone's data.
PLAIN_LITERALS = _words("0 -0 1 -1 inf -inf nan true false")
VERSION = re.compile(r"\d{1,4}(?:\.\d{1,4}){1,3}")
