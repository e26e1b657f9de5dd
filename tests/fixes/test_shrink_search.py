"""The search alone: a fake problem says what each candidate compiles to."""

import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from shrink_fakes import FakeProblem

from hloscope import HloscopeError
from hloscope.fixes import search as searching
from hloscope.fixes.search import Change, Step, search

SIZES = {"start": 1000, "half": 600, "all": 400, "chunk": 200}
RUNGS = {"start": [["half", "all"]], "all": [["chunk"]]}


def searched(budget=None, results=SIZES, rungs=RUNGS, **options):
    problem = FakeProblem(results, rungs)
    return search(problem, problem.start(), budget, **options), problem.asked[1:]


@pytest.mark.parametrize(
    ("budget", "best", "compiled"),
    [
        (1000, "start", []),
        (999, "half", ["half"]),
        (600, "half", ["half"]),
        (599, "all", ["half", "all"]),
        (1, "chunk", ["half", "all", "chunk"]),
        (None, "chunk", ["half", "all", "chunk"]),
    ],
)
def test_it_stops_at_the_first_program_that_fits(budget, best, compiled):
    outcome, asked = searched(budget)
    assert (outcome.best.state, asked, outcome.was_cut_short) == (best, compiled, False)


def test_a_stronger_rung_replaces_the_weaker_and_savings_add_up():
    assert [(change.kind, saved) for change, saved in searched()[0].best.edits] == [("all", 600), ("chunk", 200)]


@pytest.mark.parametrize(("size", "budget", "best"), [(971, None, "start"), (970, None, "a"), (990, 990, "a")])
def test_a_small_gain_counts_only_if_it_reaches_the_budget(size, budget, best):
    assert searched(budget, {"start": 1000, "a": size}, {"start": [["a"]]})[0].best.state == best


def test_a_weak_first_rung_does_not_end_its_ladder_but_a_later_one_does():
    sizes = {"start": 1000, "a": 1000, "b": 500, "c": 500, "d": 100}
    outcome, asked = searched(None, sizes, {"start": [["a", "b", "c", "d"]]})
    assert (outcome.best.state, asked) == ("b", ["a", "b", "c"])


@pytest.mark.parametrize(("size", "compiled"), [(1000, ["a"]), (500, ["a", "b"])])
def test_a_refinement_is_tried_only_after_a_rung_that_helped(size, compiled):
    finer = Step(Change("b", "", (), ""), "b", is_refinement=True)
    assert searched(None, {"start": 1000, "a": size, "b": 100}, {"start": [["a", finer]]})[1] == compiled


def test_starting_over_replaces_every_edit():
    anew = Step(Change("chunk", "", (), ""), "chunk", starts_over=True)
    outcome, _ = searched(rungs={"start": [["all"]], "all": [[anew]]})
    assert [(change.kind, saved) for change, saved in outcome.best.edits] == [("chunk", 800)]


@st.composite
def problems(draw):
    names = [f"e{number}" for number in range(12)]
    results = {name: draw(st.integers(1, 110) | st.just(HloscopeError("no"))) for name in names}
    ladders = st.lists(st.lists(st.sampled_from(names), max_size=3), max_size=3)
    return {"start": 100, **results}, {name: draw(ladders) for name in ["start", *names]}


@settings(max_examples=60)
@given(problems())
def test_a_tighter_budget_never_gives_a_larger_program(problem):
    sizes = [searched(budget, *problem)[0].best.allocated_bytes for budget in [None, *range(1, 101)]]
    assert sizes == sorted(sizes) and sizes[-1] == 100


def test_the_time_budget_returns_the_best_so_far(monkeypatch):
    monkeypatch.setattr(searching, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    outcome, asked = searched(deadline=2)
    assert (outcome.best.state, asked, outcome.was_cut_short) == ("all", ["half", "all"], True)


def test_ctrl_c_returns_the_best_so_far():
    outcome, asked = searched(None, SIZES | {"all": KeyboardInterrupt()})
    assert (outcome.best.state, asked, outcome.was_cut_short) == ("half", ["half", "all"], True)


def test_an_edit_that_does_not_compile_is_recorded_and_the_search_goes_on():
    outcome, _ = searched(None, SIZES | {"half": HloscopeError("no such option")})
    assert [(change.kind, reason) for change, reason in outcome.failures] == [("half", "no such option")]
    assert [candidate.state for candidate in outcome.compiled] == ["start", "all", "chunk"]


def test_it_gives_up_after_too_many_compilations():
    names = [f"e{number}" for number in range(100)]
    outcome, asked = searched(None, dict.fromkeys(["start", *names], 1000), {"start": [names]})
    assert outcome.was_cut_short and len(asked) + 1 == searching._MOST_COMPILATIONS


def test_progress_hears_of_each_change_before_it_is_compiled():
    heard = []
    searched(progress=lambda change, outcome: heard.append((change.kind, outcome.best.allocated_bytes)))
    assert heard == [("half", 1000), ("all", 600), ("chunk", 400)]
