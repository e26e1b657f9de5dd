"""Joins the two `shard_map`s into which `grad` splits one, so that an edit can take in both passes.

JAX makes one map for the forward pass, which returns the residuals, and one for the backward pass, which takes them.
If nothing else of the second depends on the first, as with a loss that is computed inside, one map does the same.
"""

from __future__ import annotations

from dataclasses import replace

from jax.extend import source_info_util

from hloscope.fixes.jax.ir.program import Block, Mapped, Op, spliced

_SPECS = ("in_specs", "out_specs")


def with_maps_joined(block: Block) -> Block:
    for backward in [op for op in block.ops if isinstance(op, Mapped) and op.site.is_backward]:
        makers = dict.fromkeys(block.makers.get(value) for value in backward.inputs)
        for forward in (op for op in makers if isinstance(op, Mapped) and not op.site.is_backward):
            if _hands_over_unchanged(forward, backward) and (joined := _with_joined(block, forward, backward)):
                block = joined
                break
    return block


def _hands_over_unchanged(forward: Mapped, backward: Mapped) -> bool:
    """Each device must get back just what it gave."""
    given = zip(forward.outputs, forward.options["out_specs"], forward.body.outputs, strict=True)
    taken = zip(backward.inputs, backward.options["in_specs"], backward.body.inputs, strict=True)
    forms = {value: (spec, inner.aval) for value, spec, inner in given}
    has_same_mesh = all(own == backward.options[name] for name, own in forward.options.items() if name not in _SPECS)
    return has_same_mesh and all(forms[value] == (spec, inner.aval) for value, spec, inner in taken if value in forms)


def _with_joined(block: Block, forward: Mapped, backward: Mapped) -> Block | None:
    first, last = block.ops.index(forward), block.ops.index(backward)
    dependent, before, after = set(forward.outputs), list[Op](), list[Op]()
    for op in block.ops[first + 1 : last]:
        is_dependent = not dependent.isdisjoint(op.inputs)
        (after if is_dependent else before).append(op)
        dependent.update(op.outputs if is_dependent else ())
    others = [at for at, value in enumerate(backward.inputs) if value not in forward.outputs]
    has_effects = any(op.has_effects for op in block.ops[first : last + 1])
    if has_effects or any(backward.inputs[at] in dependent for at in others):
        return None
    kept = [
        at
        for at, value in enumerate(forward.outputs)
        if value in block.outputs or any(op is not backward for op in block.readers.get(value, ()))
    ]
    first_ops, results = spliced(forward.body, forward.body.inputs, forward.site)
    inner = dict(zip(forward.outputs, results, strict=True))
    operands = [inner.get(*pair) for pair in zip(backward.inputs, backward.body.inputs, strict=True)]
    second_ops, gradients = spliced(backward.body, operands, backward.site)
    body = Block(
        (*forward.body.inputs, *(backward.body.inputs[at] for at in others)),
        (*first_ops, *second_ops),
        (*(results[at] for at in kept), *gradients),
    )
    specs = {
        "in_specs": (*forward.options["in_specs"], *(backward.options["in_specs"][at] for at in others)),
        "out_specs": (*(forward.options["out_specs"][at] for at in kept), *backward.options["out_specs"]),
    }
    unnamed = backward.site.info.replace(name_stack=source_info_util.new_name_stack())  # its ops bring their own names
    joined = Mapped(
        (*forward.inputs, *(backward.inputs[at] for at in others)),
        (*(forward.outputs[at] for at in kept), *backward.outputs),
        replace(backward.site, info=unnamed),
        body.pruned(),
        {**forward.options, **specs},
    )
    return block.with_ops([*block.ops[:first], *before, joined, *after, *block.ops[last + 1 :]])
