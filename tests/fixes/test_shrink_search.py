"""The search alone: a fake problem says what each candidate compiles to."""

import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from shrink_fakes import FakeProblem, name_of

from hloscope import HloscopeError
from hloscope.fixes import search as searching
from hloscope.fixes.account import Account
from hloscope.fixes.plan import PlannedEdit
from hloscope.fixes.search import Candidate, Change, Outcome, search

SIZES = {"start": 1000, "half": 600, "all": 400, "chunk": 200}
RUNGS = {"start": [["half", "all"]], "all": [["chunk"]]}


@pytest.fixture(autouse=True, scope="module")
def seconds_by_name():
    """An edit takes as many seconds as its name has letters."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Candidate, "seconds", property(lambda candidate: sum(len(e.kind) for e in candidate.edits)))
        yield


def savings(outcome):
    return [(edit.kind, edit.saving_bytes, edit.is_share) for edit in Account(outcome, ()).edits]


def candidate(size, *names):
    changes = tuple(Change(name, "", (), "", predicted_bytes=len(name)) for name in names)
    explanation = SimpleNamespace(timeline=SimpleNamespace(allocated_bytes=size))
    return Candidate(tuple(PlannedEdit(name, {}) for name in names), changes, None, explanation)


def outcome_of(budget, *candidates):
    outcome = Outcome(start := candidate(1000), [start], budget)
    for each in candidates:
        outcome.add(each)
    return outcome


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
    assert (name_of(outcome.best.edits), asked, outcome.was_cut_short) == (best, compiled, False)


def test_a_stronger_rung_replaces_the_weaker_and_savings_add_up():
    assert savings(searched()[0]) == [("all", 600, False), ("chunk", 200, False)]


@pytest.mark.parametrize(("size", "budget", "best"), [(971, None, "start"), (970, None, "a"), (990, 990, "a")])
def test_a_small_gain_counts_only_if_it_reaches_the_budget(size, budget, best):
    assert name_of(searched(budget, {"start": 1000, "a": size}, {"start": [["a"]]})[0].best.edits) == best


def test_a_weak_first_rung_does_not_end_its_ladder_but_a_later_one_does():
    sizes = {"start": 1000, "a": 1000, "b": 500, "c": 500, "d": 100}
    outcome, asked = searched(None, sizes, {"start": [["a", "b", "c", "d"]]})
    assert (name_of(outcome.best.edits), asked) == ("b", ["a", "b", "c"])


@pytest.mark.parametrize(("budget", "best"), [(500, "quick"), (400, "slower"), (100, "equal"), (None, "equal")])
def test_the_quickest_that_fits_wins_and_otherwise_the_smallest(budget, best):
    compiled = [candidate(300, "the slowest"), candidate(400, "slower"), candidate(500, "quick")]
    compiled += [candidate(299, "equal")] if best == "equal" else []
    assert name_of(outcome_of(budget, *compiled).best.edits) == best


def test_edits_that_were_compiled_only_together_share_their_saving():
    outcome = outcome_of(None, candidate(900, "a"), candidate(500, "a", "b", "ccc"))
    assert savings(outcome) == [("a", 100, False), ("b", 100, True), ("ccc", 300, True)]


@st.composite
def problems(draw):
    names = [f"e{number}" for number in range(12)]
    results = {name: draw(st.integers(1, 110) | st.just(HloscopeError("no"))) for name in names}
    ladders = st.lists(st.lists(st.sampled_from(names), max_size=3), max_size=3)
    return {"start": 100, **results}, {name: draw(ladders) for name in ["start", *names]}


@settings(max_examples=60)
@given(problems())
def test_on_ladders_a_tighter_budget_never_gives_a_larger_program(problem):
    sizes = [searched(budget, *problem)[0].best.allocated_bytes for budget in [None, *range(1, 101)]]
    assert sizes == sorted(sizes) and sizes[-1] == 100


def test_the_time_budget_returns_the_best_so_far(monkeypatch):
    monkeypatch.setattr(searching, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    outcome, asked = searched(deadline=2)
    assert (name_of(outcome.best.edits), asked, outcome.was_cut_short) == ("all", ["half", "all"], True)


def test_ctrl_c_returns_the_best_so_far():
    outcome, asked = searched(None, SIZES | {"all": KeyboardInterrupt()})
    assert (name_of(outcome.best.edits), asked, outcome.was_cut_short) == ("half", ["half", "all"], True)


def test_an_edit_that_does_not_compile_is_recorded_and_the_search_goes_on():
    outcome, _ = searched(None, SIZES | {"half": HloscopeError("no such option")})
    assert [(changes[-1].kind, reason) for changes, reason in outcome.failures] == [("half", "no such option")]
    assert [name_of(candidate.edits) for candidate in outcome.compiled] == ["start", "all", "chunk"]


def test_it_gives_up_after_too_many_compilations():
    names = [f"e{number}" for number in range(100)]
    outcome, asked = searched(None, dict.fromkeys(["start", *names], 1000), {"start": [names]})
    assert outcome.was_cut_short and len(asked) + 1 == searching._MOST_COMPILATIONS


def test_progress_hears_of_each_change_before_it_is_compiled():
    heard = []
    searched(progress=lambda changes, outcome: heard.append((changes[-1].kind, outcome.best.allocated_bytes)))
    assert heard == [("half", 1000), ("all", 600), ("chunk", 400)]
