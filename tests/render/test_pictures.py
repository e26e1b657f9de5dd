import csv
import sys
from xml.etree import ElementTree

import pytest
from samples import SAMPLES, file_of, having, make_hostile

import hloscope
from hloscope.analysis.pictures.layer_groups import layer_groups
from hloscope.model.units import parse_size


def texts(svg):
    return [element.text or "" for element in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text")]


@pytest.mark.parametrize("name", having("peak_bytes"))
def test_every_sample_is_drawn_within_the_node_limit(cli, tmp_path, name):
    assert cli("graph", SAMPLES / name, "-o", tmp_path / "peak.svg").status == 0
    assert 1 <= (tmp_path / "peak.svg").read_text().count('class="node"') <= 60
    analysis = hloscope.load(SAMPLES / name)
    axes = analysis.plot().axes[0]
    top = max(patch.get_data().values.max() for patch in axes.patches if hasattr(patch, "get_data"))
    assert top * parse_size("1" + axes.get_ylabel()[-4:-1]) == pytest.approx(analysis.peak_bytes)


def test_a_timeline_is_written_as_an_image(cli, tmp_path):
    assert cli("timeline", SAMPLES / "gpu_cond_residuals", "-o", tmp_path / "t.png").status == 0
    assert (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")


def test_diagram_marks_the_culprit_with_no_dot_on_path(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    hloscope.load(SAMPLES / "gpu_cond_residuals").diagram().save(tmp_path / "peak.svg")
    shown = texts(tmp_path / "peak.svg")
    assert any(text.startswith("+1,") and "MiB over eager" in text for text in shown)
    assert shown.count("conditional at jax_cases.py:33") == 4
    assert sum(text.startswith(("true branch: ", "false branch: ")) for text in shown) == 8


def test_fusion_shows_its_ops_and_around_moves_the_centre(cli):
    analysis = hloscope.load(SAMPLES / "gpu_fusion_fan_in")
    assert "fuses 11 × add" in analysis.diagram().source
    assert "At step" in analysis.diagram(around="wrapped_tanh.3").source
    with pytest.raises(hloscope.HloscopeError, match="Similar names: .*wrapped_tanh"):
        analysis.diagram(around="wrapped_tan")


@pytest.mark.parametrize(
    ("extension", "start"), [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("dot", b"digraph"), ("graphml", b"<?xml")]
)
def test_extension_selects_the_format(cli, tmp_path, extension, start):
    cli("graph", SAMPLES / "gpu_healthy", "-o", tmp_path / f"g.{extension}")
    assert (tmp_path / f"g.{extension}").read_bytes().startswith(start)


def test_without_any_graphviz_the_dot_is_kept(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    result = cli("graph", SAMPLES / "gpu_healthy", "-o", tmp_path / "g.svg")
    assert result.status == 2 and "apt-get install graphviz" in result.err
    assert (tmp_path / "g.svg.dot").read_text().startswith("digraph")


def test_bad_outputs_are_refused_and_inputs_kept(cli, copy_of, tmp_path):
    folder = copy_of("gpu_healthy")
    hlo = file_of(folder, "before_optimizations.txt")
    before = hlo.read_bytes()
    (tmp_path / "link.csv").symlink_to(hlo)
    for output in (hlo, tmp_path / "link.csv", tmp_path / "missing" / "t.csv"):
        assert cli("timeline", folder, "-o", output).status == 2
    assert hlo.read_bytes() == before


def test_dump_text_stays_text(cli, copy_of, tmp_path):
    folder = make_hostile(copy_of("gpu_fusion_fan_in"))
    for command, output in (("graph", "g.svg"), ("graph", "g.graphml"), ("timeline", "t.svg"), ("timeline", "t.csv")):
        assert cli(command, folder, "-o", tmp_path / output).status == 0
    assert any('"q" \\N &amp;' in text for text in texts(tmp_path / "g.svg"))
    assert ElementTree.parse(tmp_path / "g.graphml").getroot().tag.endswith("graphml")
    cells = [cell for row in csv.reader((tmp_path / "t.csv").read_text().splitlines()) for cell in row]
    assert any(cell.startswith("'=[bold") for cell in cells)
    assert not any(cell.startswith("=") for cell in cells)


def test_the_diagram_groups_by_layer_and_puts_the_largest_on_top(tmp_path):
    hloscope.load(SAMPLES / "gpu8_replicated_adam").diagram().save(tmp_path / "peak.svg")
    drawn = ElementTree.parse(tmp_path / "peak.svg").iter("{http://www.w3.org/2000/svg}text")
    downwards = [text.text for text in sorted(drawn, key=lambda text: float(text.get("y")))]
    first = downwards.index("params[*] (8 layers): 960 MiB")
    assert [text for text in downwards[first:] if text in ("448 MiB", "64 MiB")][:3] == ["448 MiB", "448 MiB", "64 MiB"]


def test_a_group_is_split_only_while_it_is_most_of_the_model():
    sizes = {
        ("net", "block_0", "attention"): 30,
        ("net", "block_1", "attention"): 30,
        ("net", "block_1", "attention", "query"): 5,
        ("net", "block_0"): 10,
        ("net", "head", "dense"): 20,
        (): 5,
    }
    assert list(map(layer_groups({path: path for path in sizes}, sizes).get, sizes)) == [
        *["net/block_*/attention (2 layers)"] * 3,
        "net/block_0, own",
        "net/head",
        None,
    ]
    assert layer_groups({"a": ("net",), "b": ()}, {"a": 49, "b": 51}) == {}
