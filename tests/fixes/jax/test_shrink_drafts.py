"""On a local GPU, candidates are drafts and only the winner is compiled for real. Here the CPU stands in for it."""

import pytest
from shrinkable import assert_close, kernel_loss, needs_shrink, normal

import hloscope

pytestmark = needs_shrink
W, X = normal(4, 4), normal(256, 4, seed=1)


@pytest.fixture
def real_compilations(monkeypatch):
    from hloscope.fixes.jax import drafts
    from hloscope.fixes.task import Task

    explain, real = Task.explain, []

    def noting(task, subject):
        real.extend([] if isinstance(subject, drafts.Draft) else [subject])
        return explain(task, subject)

    monkeypatch.setattr(drafts, "wants_drafts", lambda task: True)
    monkeypatch.setattr(drafts, "side_by_side", lambda: 2)
    monkeypatch.setattr(Task, "explain", noting)
    return real


def test_only_the_winner_and_the_original_are_compiled_for_real(real_compilations):
    shrunk = hloscope.shrink(kernel_loss, W, X, budget="64KiB")
    assert shrunk.fits and len(real_compilations) == 2
    assert "compiler_options" not in shrunk.jit_options and shrunk.notes == []
    assert_close(shrunk(W, X), kernel_loss(W, X))


def test_an_original_that_may_fit_is_compiled_for_real(real_compilations):
    shrunk = hloscope.shrink(kernel_loss, W, X, budget="1MiB")
    assert (len(real_compilations), shrunk.edits, shrunk.notes) == (1, [], [])
