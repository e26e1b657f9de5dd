"""Detectors that need no eager side run ahead of it, and that changes no finding."""

from dataclasses import replace

import pytest
from samples import SAMPLES

import hloscope
from hloscope.analysis import explanation
from hloscope.causes import diagnose
from hloscope.causes.catalog import CAUSES


@pytest.fixture
def events(monkeypatch):
    """The ids of the detectors as they run, and "eager" where the eager side is asked for."""
    seen = []

    def noting(name, function):
        return lambda *arguments: seen.append(name) or function(*arguments)

    causes = {name: replace(c, detect=c.detect and noting(name, c.detect)) for name, c in CAUSES.items()}
    monkeypatch.setattr(diagnose, "CAUSES", causes)
    monkeypatch.setattr(explanation, "eager_sides", noting("eager", explanation.eager_sides))
    return seen


def test_the_eager_side_is_asked_for_last_and_each_detector_runs_once(events):
    hloscope.load(SAMPLES / "gpu_cond_residuals")
    ahead = {name for name, cause in CAUSES.items() if cause.detect and not cause.reads_eager}
    assert ahead <= set(events[: events.index("eager")])
    assert len(events) == len(set(events))


def test_later_detectors_look_again_once_a_cause_that_waited_has_taken_buffers(events):
    analysis = hloscope.load(SAMPLES / "tf_routed_experts")
    assert "dynamic_bound" in [finding.cause for finding in analysis.findings]
    assert (events.count("cond_residuals"), events.count("saved_activations")) == (1, 2)
