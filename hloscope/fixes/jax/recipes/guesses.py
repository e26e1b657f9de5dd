"""Guesses changes to the source that may do what an edit does.

A guess must keep the results if it can be traced at all. Whether it can, and whether it saves, `checking` finds out.
"""

from __future__ import annotations

import ast
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

import jax
from jax import lax

from hloscope.fixes.jax.ir.program import Op
from hloscope.fixes.jax.planning.forecast import products_of
from hloscope.fixes.jax.recipes.source import Call, Calls, File, Splice
from hloscope.fixes.plan import PlannedEdit
from hloscope.frameworks.libraries import DIFFRAX, EQUINOX, HAIKU, LINEN, NNX

_LEAST_SHARE = 0.1
"""A call that makes less of the edit's bytes is not worth a changed line."""
_MOST_OF_IT = 0.6
"""The calls that are changed must together make this share of the edit's bytes."""
_BODIES = (
    (lax.scan, {0: "f"}),
    (lax.map, {0: "f"}),
    (lax.fori_loop, {2: "body_fun"}),
    (lax.cond, {1: "true_fun", 2: "false_fun"}),
)
"""Each construct has the positions and names of the functions that it takes."""


class Guess(NamedTuple):
    splices: Sequence[Splice]
    neater: Sequence[Splice] = ()
    """This spelling is shorter, but may trace a static argument, rename parameters, or trace several calls as one."""


def guesses_for(edit: PlannedEdit, ops: Sequence[Op], calls: Calls, library: str | None) -> Iterator[Guess]:
    """`ops` are those that the edit took hold of. The likeliest guess comes first."""
    if edit.kind == "compiler_option":
        yield Guess(())
    elif library == HAIKU:  # JAX's transformations pass in its `apply`, and then leak tracers in its `init`
        return
    elif edit.kind in ("recompute_blocks", "recompute_values"):
        yield from _checkpointed(ops, calls, library, _policies(edit, ops))
    elif edit.kind == "recompute_branches" or (edit.kind == "recompute_scan" and edit.parameter("levels", int) == 1):
        constructs = dict.fromkeys(call for op in ops for call in itertools.islice(calls.of(op), 1))
        if splices := [splice for call in constructs for splice in _checkpointed_bodies(call)]:
            yield Guess(splices)
        yield from _checkpointed([op for each in ops for body in each.blocks for op in body.ops], calls, library, ("",))
    elif edit.kind in ("chunk", "microbatch") and ops:
        length = ops[0].outputs[edit.parameter("result", int)].shape[edit.parameter("axis", int)]
        size = -(-length // edit.parameter("chunks", int))
        for call in _shares(ops, calls):
            yield from (Guess([Splice(call.file, call.node, text)]) for text in _mapped(call, size))


def _policies(edit: PlannedEdit, ops: Sequence[Op]) -> tuple[str, ...]:
    """An empty name stands for no policy. Products with batch axes are attention's, which are cheap to repeat."""
    if edit.kind == "recompute_blocks":
        return ("",)
    return ("", "dots_with_no_batch_dims_saveable") if any(map(products_of, ops)) else ("dots_saveable", "")


def _shares(ops: Sequence[Op], calls: Calls) -> dict[Call, float]:
    """Gives the share of the ops' bytes that is made under each call, the smallest and innermost first."""
    sizes: Counter[Call] = Counter()
    for op in ops:
        sizes.update(dict.fromkeys(calls.of(op), sum(value.size_bytes for value in op.outputs)))
    total_bytes = max(sum(value.size_bytes for op in ops for value in op.outputs), 1)
    shares = {call: sizes[call] / total_bytes for call in sorted(sizes, key=sizes.__getitem__)}
    return {call: share for call, share in shares.items() if share >= _LEAST_SHARE}


def _checkpointed(ops: Sequence[Op], calls: Calls, library: str | None, policies: Sequence[str]) -> Iterator[Guess]:
    """Each guess wraps the calls in one function, such as those of the attention and the MLP in a loop over layers."""
    shares, by_caller = _shares(ops, calls), dict[CodeType, list[Call]]()
    for call in shares:
        if call.is_of_a_block and not any(isinstance(node, ast.NamedExpr) for node in ast.walk(call.node)):
            by_caller.setdefault(call.caller, []).append(call)
    groups = [own for own in by_caller.values() if sum(map(shares.__getitem__, own)) >= _MOST_OF_IT]
    groups[:2] = sorted(groups[:2], key=len)  # one call of a block reads better than several calls inside it
    for own, policy in itertools.product(groups, policies):
        outer = [call for call in own if not any(call.node in ast.walk(c.node) for c in own if c.node is not call.node)]
        outer = list({call.node: call for call in outer}.values())
        pairs = [(call, _spellings(call, library, policy)) for call in outer]
        yield Guess(*([Splice(call.file, call.node, texts[at]) for call, texts in pairs] for at in (0, 1)))


def _spellings(call: Call, library: str | None, policy: str) -> tuple[str, str]:
    """Gives a spelling that closes over the arguments, so that static ones stay static, and a neater one."""
    file, node = call.file, call.node
    whole, callee, own_jax = file.text_of(node), file.text_of(node.func), file.name_of("jax")
    arguments = whole.removeprefix(callee) if whole.startswith(callee) else _arguments(file, node)
    options = f", policy={own_jax}.checkpoint_policies.{policy}" if policy else ""
    if library == LINEN and call.caller.co_varnames[:1] == ("self",):
        remat = f"{file.name_of('flax.linen')}.remat"
        closed = f"{remat}(lambda self: {whole}{options})(self)"
        if isinstance(node.func, ast.Call) and any(keyword.arg == "name" for keyword in node.func.keywords):
            module = file.text_of(node.func.func)  # without a name of its own, its parameters would be renamed
            return closed, f"{remat}({module}{options}){whole.removeprefix(module)}"
        return closed, closed
    if library == NNX:  # a module must be an argument, or its state could not change
        remat, name = f"{file.name_of('flax.nnx')}.remat", _unused_name(node, "module")
        if callable(file.value_of(node.func)):
            return (
                f"{remat}(lambda *arguments: {callee}(*arguments){options}){arguments}",
                f"{remat}({callee}{options}){arguments}",
            )
        closed = f"{remat}(lambda {name}: {name}{arguments}{options})({callee})"
        return closed, closed
    wrapper = (
        f"{file.name_of('equinox')}.filter_checkpoint" if library in (EQUINOX, DIFFRAX) else f"{own_jax}.checkpoint"
    )
    return f"{own_jax}.checkpoint(lambda: {whole}{options})()", f"{wrapper}({callee}{options}){arguments}"


def _arguments(file: File, node: ast.Call) -> str:
    return f"({', '.join(map(file.text_of, [*node.args, *node.keywords]))})"


def _unused_name(node: ast.AST, name: str) -> str:
    used = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    while name in used:
        name += "_"
    return name


def _given(node: ast.Call, position: int, name: str) -> ast.expr | None:
    if any(isinstance(each, ast.Starred) for each in node.args[: position + 1]):
        return None
    named = (keyword.value for keyword in node.keywords if keyword.arg == name)
    return node.args[position] if position < len(node.args) else next(named, None)


def _checkpointed_bodies(call: Call) -> Iterator[Splice]:
    """A lambda that calls nothing, such as the branch that skips a layer, has nothing to save."""
    file, function = call.file, call.file.value_of(call.node.func)
    wrapper = f"{file.name_of('jax')}.checkpoint"
    bodies = [_given(call.node, *each) for known, own in _BODIES if function is known for each in own.items()]
    if function is lax.switch and (branches := _given(call.node, 1, "branches")):
        if isinstance(branches, (ast.List, ast.Tuple)):
            bodies += branches.elts
        else:
            yield Splice(file, branches, f"[{wrapper}(branch) for branch in {file.text_of(branches)}]")
    for body in filter(None, bodies):
        if not isinstance(body, ast.Lambda) or any(isinstance(node, ast.Call) for node in ast.walk(body)):
            yield Splice(file, body, f"{wrapper}({file.text_of(body)})")


def _mapped(call: Call, size: int) -> Iterator[str]:
    """Spells `vmap(f)(xs)` as `lax.map`, first plainly, and then so that a gradient keeps nothing of each batch."""
    file, node, vmap = call.file, call.node, call.node.func
    if not isinstance(vmap, ast.Call) or file.value_of(vmap.func) is not jax.vmap or not (axes := _axes(node, vmap)):
        return
    function, texts = file.text_of(vmap.args[0]), list(map(file.text_of, node.args))
    mapped = [text for text, axis in zip(texts, axes, strict=True) if axis == 0]
    if axes != [0]:
        row = _unused_name(node, "row")
        rows = (f"{row}[{at}]" if len(mapped) > 1 else row for at in itertools.count())
        inside = ", ".join(next(rows) if axis == 0 else text for text, axis in zip(texts, axes, strict=True))
        is_atom = isinstance(vmap.args[0], (ast.Name, ast.Attribute, ast.Call, ast.Subscript))
        function = f"lambda {row}: {function if is_atom else f'({function})'}({inside})"
    own_jax, xs = file.name_of("jax"), f"({', '.join(mapped)})" if len(mapped) > 1 else mapped[0]
    own_lax = "lax" if file.scope.get("lax") is lax else f"{own_jax}.lax"
    for body in (function, f"{own_jax}.checkpoint({function})"):
        yield f"{own_lax}.map({body}, {xs}, batch_size={size})"


def _axes(node: ast.Call, vmap: ast.Call) -> list[int | None] | None:
    """Gives 0 or None for each argument, or nothing unless `lax.map` does the same as this `vmap`."""
    given = _given(vmap, 1, "in_axes")
    has_options = len(vmap.args) + len(vmap.keywords) != (2 if given else 1) or not vmap.args
    if has_options or node.keywords or any(isinstance(each, ast.Starred) for each in (*node.args, *vmap.args)):
        return None
    try:
        axes = ast.literal_eval(given) if given else 0
    except ValueError:
        return None
    axes = list(axes) if isinstance(axes, (tuple, list)) else [axes] * len(node.args)
    if len(axes) != len(node.args) or 0 not in axes or any(axis not in (0, None) for axis in axes):
        return None
    # An argument that is not mapped moves into the lambda, where a call in it would run more than once.
    shared = (
        each for argument, axis in zip(node.args, axes, strict=True) if axis is None for each in ast.walk(argument)
    )
    return None if any(isinstance(each, ast.Call) for each in shared) else axes
