"""Why each of JAX's other primitives cannot work on a part. A test holds this table to the installed JAX."""

from __future__ import annotations

_REASONS = {
    "is opened, or is kept whole because it places its values or has a context of its own": """
        call call_hi_primitive closed_call cond custom_jvp_call custom_linear_solve custom_vjp_call eval_jaxpr jit
        optimization_barrier remat2 scan shard_map while
    """,
    "has an effect, which must happen once": """
        accum_grad_in_ref addupdate after_all box_get box_set check create_token dce_sink debug_callback debug_print
        empty_ref free_ref freeze get inspect_sharding io_callback log_extend log_read new_box new_log new_ref pin precv
        psend pure_callback rng_uniform run_state shape_assertion swap unpin unreachable
    """,
    "runs code that shrink cannot look into": """
        call_exported composite core_map cudnn_fusion custom_partitioning custom_vmap_call dot_general_ext
        dot_product_attention_bwd dot_product_attention_bwd_wrapper dot_product_attention_fp8_bwd
        dot_product_attention_fp8_bwd_wrapper dot_product_attention_fp8_fwd dot_product_attention_fp8_fwd_wrapper
        dot_product_attention_fwd dot_product_attention_fwd_wrapper ffi_call linear_call remat_opt scaled_dot
        scaled_matmul scaled_matmul_wrapper xla_metadata_call
    """,
    "moves data between devices or kinds of memory": """
        all_gather all_gather_done all_gather_invariant all_gather_reduced all_gather_reduced_start all_gather_start
        all_to_all all_to_all_done all_to_all_start device_put dynamic_update_slice_async_done
        dynamic_update_slice_async_start pbroadcast pbroadcast_done pbroadcast_dynamic pbroadcast_start pmax_scatter
        pmin_scatter ppermute_done ppermute_start preduced psum_done psum_invariant_start psum_start pxor
        ragged_all_to_all reduce_scatter reduce_scatter_done reduce_scatter_start reduced_vary_cast reduced_vary_cast_p
        relayout unreduced_pmax unreduced_pmin unreduced_psum unreduced_psum_start unreduced_reduce_scatter
        unreduced_reduce_scatter_start vary_unreduced_cast vary_unreduced_cast_p with_memory_space_constraint
    """,
    "draws all its numbers from one state": "iota_2x32_shape random_poisson raw_bits rng_bit_generator",
    "works on whole matrices, or on groups of rows that the data choose": """
        cholesky_update ragged_dot_general symmetric_product
    """,
    "gives one number": "axis_index dim_as_value dimension_size platform_index",
    "only serves JAX's own transformations": """
        broadcast_to call_hi_primitive_linearized create_linear custom_jvp_call_jaxpr custom_lin empty2 from_edtype
        stage tie to_edtype xla_metadata_value zeros_like
    """,
}

REASONS = {name: reason for reason, names in _REASONS.items() for name in names.split()}
"""For each primitive, the end of a sentence that starts with its name."""
