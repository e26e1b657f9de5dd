"""Public results pickle, and those that release 0.2.0 pickled load. Never regenerate the file in stored/."""

import gzip
import pickle
import subprocess
import sys

import pytest
from picklable import results
from samples import EXPECTED, MIB, ROOT, SAMPLES

import hloscope

STORED = ROOT / "tests" / "stored" / "results-0.2.0.pickle.gz"


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    return results(SAMPLES, tmp_path_factory.mktemp("scratch"))


@pytest.fixture(scope="module")
def stored():
    return pickle.loads(gzip.decompress(STORED.read_bytes()))


def test_results_come_back_the_same(fresh):
    for name, back in pickle.loads(pickle.dumps(fresh)).items():
        assert (type(back), repr(back)) == (type(fresh[name]), repr(fresh[name])), name


def test_stored_results_have_todays_classes_and_show_themselves(stored, fresh):
    for name, result in stored.items():
        assert type(result) is type(fresh[name]) and repr(result), name
        if hasattr(result, "to_dict"):
            assert result.to_dict().keys() == fresh[name].to_dict().keys(), name


def test_stored_results_keep_their_attributes(stored):
    assert (stored["finding"].cause, stored["finding"].sources[0].line) == ("fusion_fan_in", 73)
    assert (stored["change"].cause, stored["change"].status) == ("fusion_fan_in", "went")
    assert (stored["fit"].fits, [lever.lever for lever in stored["fit"].plan]) == (False, ["recompute"])
    assert stored["log"].failures[0].findings[0].cause == "padding"
    assert stored["log_with_dump"].warnings[0].count == 10
    assert stored["footprint"].context_bytes == 618 * MIB
    assert stored["diff"].allocated_delta_bytes == 0
    assert isinstance(stored["error"], hloscope.HloscopeError)


def test_stored_analysis_works_without_its_dump(stored, fresh):
    old, new = stored["analysis"], fresh["analysis"]
    assert old.allocated_bytes == EXPECTED["gpu_healthy"]["allocated_bytes"]
    assert old.live_at_peak == new.live_at_peak and old.timeline.equals(new.timeline)
    assert pickle.loads(pickle.dumps(old)).peak_bytes == new.peak_bytes


def test_stored_results_load_in_a_process_that_has_not_imported_hloscope():
    program = "import gzip, pickle, sys; print(pickle.load(gzip.open(sys.argv[1]))['fit'].budget_bytes)"
    assert subprocess.check_output([sys.executable, "-c", program, STORED], cwd=ROOT, text=True).strip() == str(1 << 30)
