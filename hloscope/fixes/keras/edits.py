"""The edits of a Keras plan: how each names its site, when it is refused, and which hooks it becomes.

Keras makes up new names each time a model is built, so a site has the layer's class, and its path of attributes and
positions, such as "model.layers[2].attention". A path is only looked up among the model's own, and never evaluated.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from hloscope.fixes.keras import internals
from hloscope.fixes.keras.hooks import Hook, Run, do_cross
from hloscope.fixes.keras.survey import Call
from hloscope.fixes.plan import PlanError, PlannedEdit
from hloscope.frameworks.base import TENSORFLOW

READ_ONCE, RECOMPUTE_STEPS, RECOMPUTE = KINDS = "read_once", "recompute_steps", "recompute"
_DEEPEST = 4
"""Lists and dictionaries are searched for layers to this depth, since one may hold itself."""


class Sites:
    """Translates between the edits of a plan and the layers of one model, whose step made the calls in `root`."""

    def __init__(self, model: Any, root: Call) -> None:
        self.root, self._model = root, model
        self.paths = _paths(model)
        """Maps the `id` of each layer to its path."""
        self._calls: dict[str, list[Call]] = {}
        for call in root.walk():
            if id(call.layer) in self.paths:
                self._calls.setdefault(self.paths[id(call.layer)], []).append(call)

    def edit(self, kind: str, call: Call, run: Run | None = None, **parameters: bool) -> PlannedEdit:
        """The site of a run has the classes that it calls, so that it is not found once other layers have its place."""
        site: dict[str, Any] = {"layer": self.paths[id(call.layer)], "class": type(call.layer).__name__}
        if run:
            site |= {"start": run[0], "calls": [type(part.layer).__name__ for part in call.parts[slice(*run)]]}
        return PlannedEdit(kind, site, parameters)

    def site_of(self, edit: PlannedEdit) -> tuple[Any, Run | None]:
        """Finds the edit's layer, and its run if it has one. Raises `PlanError` unless the step calls such a layer."""
        if edit.kind not in KINDS:
            raise edit.damaged(f"is unknown, since a Keras model takes only {', '.join(KINDS)}")
        site, run = edit.site, None
        fields: dict[str, type] = {"layer": str, "class": str}
        if edit.kind == RECOMPUTE and "start" in site:
            fields |= {"start": int, "calls": list}
        if {name: type(value) for name, value in site.items()} != fields:
            raise edit.damaged(f"needs a site with just the fields {', '.join(fields)}, each of the right type")
        if unknown := set(edit.parameters) - ({"force_cell"} if edit.kind == RECOMPUTE_STEPS else set()):
            raise edit.damaged(f"has the unknown parameter {min(unknown)!r:.80}")
        if "start" in site:
            run = site["start"], site["start"] + len(site["calls"])
            if not 0 <= run[0] < run[1]:
                raise edit.damaged("has a run that is empty, or starts before the first call")
        for call in self._calls_at(site["layer"]):
            if {**self.edit(edit.kind, call, run).site, "layer": site["layer"]} == site and (not run or call.nodes):
                return call.layer, run
        raise edit.without_site()

    def _calls_at(self, path: str) -> list[Call]:
        """A plan may reach a layer by any of its paths."""
        if path not in self._calls and (layer := _found(self._model, "model", path)) is not None:
            path = self.paths[id(layer)]
        return self._calls.get(path, [])

    def covered(self, edit: PlannedEdit) -> list[Call]:
        """Lists the calls that an edit covers, with all those inside them, in the order of the forward pass."""
        run = self.site_of(edit)[1]
        calls = self._calls_at(edit.site["layer"])
        outermost = [part for call in calls for part in call.parts[slice(*run)]] if run else calls
        return [each for call in outermost for each in call.walk()]

    def hooks(self, edits: Sequence[PlannedEdit]) -> list[Hook]:
        """Applies the edits. Raises `PlanError` for one that has no site, would not be exact, or would do nothing."""
        reading, whole = [], []
        runs: dict[Any, list[Run]] = {}
        for edit in edits:
            layer, run = self.site_of(edit)
            if objection := self.objection(edit):
                raise PlanError(f'the plan\'s edit {edit.kind!r} of "{layer.name}" cannot be made: {objection}.')
            if edit.kind == READ_ONCE:
                reading.append(Hook(layer, ()))
            elif edit.kind == RECOMPUTE_STEPS:
                whole += [Hook(layer, steps_by_cell=True)] if edit.parameter("force_cell", bool) else []
                whole.append(Hook(layer.cell))
            elif run is None:
                whole.append(Hook(layer))
            elif any(do_cross(run, other) for other in runs.setdefault(layer, [])):
                raise edit.damaged("has a run that overlaps another, and neither holds the other")
            else:
                runs[layer].append(run)
        # A later hook on a layer replaces an earlier one, and recomputing reads the weights once too.
        hooks = [*reading, *whole, *(Hook(layer, tuple(sorted(set(own)))) for layer, own in runs.items())]
        return list(dict.fromkeys(hooks))

    def objection(self, edit: PlannedEdit) -> str | None:
        """Says why an edit would not be exact, or would do nothing. It is None for an edit that can be made."""
        if edit.kind == READ_ONCE:
            return None if keras.backend.backend() == TENSORFLOW else "it is only for Keras on TensorFlow"
        layer, calls = self.site_of(edit)[0], self.covered(edit)
        if edit.kind == RECOMPUTE_STEPS:
            if not isinstance(layer, keras.layers.RNN):
                return "it is no recurrent layer"
            if edit.parameter("force_cell", bool):
                if not _may_skip_cell(layer):
                    return "only a plain GRU or LSTM can be made to call its cell"
            elif not any(call.layer is layer.cell for call in calls):
                return "it does not call its cell here, as it did where the plan was made"
        return next((f'in "{call.layer.name}", {call.objection}' for call in calls if call.objection), None)


def _may_skip_cell(layer: Any) -> bool:
    """Keras's GRU and LSTM have loops that do just what their cells do. A subclass's own loop may not."""
    return type(layer).inner_loop in (keras.layers.GRU.inner_loop, keras.layers.LSTM.inner_loop)


def _paths(model: Any) -> dict[int, str]:
    """Gives each layer the shortest of its paths by public names.

    Only a layer that has none, since its owner keeps it private, is reached by the name that the owner uses.
    """
    paths, layers = {id(model): "model"}, [model]
    for kinds in ((_public_steps,), (_public_steps, _private_steps), _ALL_STEPS):
        for layer in layers:
            for step, part in (each for steps in kinds for each in steps(layer)):
                if id(part) not in paths:
                    paths[id(part)] = paths[id(layer)] + step
                    layers.append(part)
    return paths


def _found(layer: Any, own_path: str, path: str) -> Any | None:
    if own_path == path:
        return layer
    for step, part in (each for steps in _ALL_STEPS for each in steps(layer)):
        if f"{path}.".startswith(f"{own_path}{step}."):
            return _found(part, own_path + step, path)
    return None


def _public_steps(layer: Any) -> Iterator[tuple[str, Any]]:
    """Yields the ways from a layer to its parts. A property counts if it hands out the attribute of its own name."""
    for name, value in list(vars(layer).items()):
        public = name.lstrip("_")
        if name == public:
            yield from _layers_in(value, f".{name}")
        elif isinstance(getattr(type(layer), public, None), property) and any(_layers_in(value, "")):
            with contextlib.suppress(Exception):  # A property may refuse until its layer is built.
                yield from _layers_in(getattr(layer, public), f".{public}")
    if isinstance(layer, keras.Model):
        yield from _layers_in(layer.layers, ".layers")


def _private_steps(layer: Any) -> Iterator[tuple[str, Any]]:
    """TensorFlow keeps lists of its own of a layer's parts, under names that start with "_self_"."""
    for name, value in vars(layer).items():
        if name.startswith("_") and name != "_layers" and not name.startswith("_self_"):
            yield from _layers_in(value, f".{name}")


def _tracked_steps(layer: Any) -> Iterator[tuple[str, Any]]:
    """Keras still tracks a layer that is in a set, or in no attribute any more."""
    return _layers_in(internals.parts_of(layer), "._layers")


_ALL_STEPS = _public_steps, _private_steps, _tracked_steps


def _layers_in(value: Any, path: str, depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
    if isinstance(value, keras.Layer):
        yield path, value
    elif depth and isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _layers_in(item, f"{path}[{key!r}]", depth - 1)
