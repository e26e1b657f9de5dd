"""TensorFlow's autoclustering compiles a step in pieces, so that no module's plan is the step's."""

from __future__ import annotations

from collections.abc import Sequence

from hloscope.frameworks.clusters import cluster_of


def split_step_note(module_name: str, sibling_names: Sequence[str]) -> str | None:
    """Returns what the module's figures cover, or None if it is no cluster. `sibling_names` may include its own."""
    own = cluster_of(module_name)
    if own is None:
        return None
    count = len({own, *filter(None, map(cluster_of, sibling_names))})
    # Names do not say which function, or which trace of it, a cluster was cut from.
    split = (
        f"split the program into {count:,} clusters, counting all its functions and traces"
        if count > 1
        else "splits a step into clusters, and only one of them is here"
    )
    return (
        f"TensorFlow's autoclustering {split}. The figures cover {own} alone, not the step: they leave out other "
        "clusters, ops that run outside XLA, and the tensors kept between them. For the whole step's plan, compile it "
        "with jit_compile=True."
    )
