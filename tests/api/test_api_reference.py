import dataclasses
import inspect
import re

import pytest
from samples import ROOT, SAMPLES

import hloscope

PAGE = (ROOT / "docs" / "api.md").read_text()


def listed_under(title):
    section = PAGE.partition(f"\n## {title}\n")[2].partition("\n## ")[0]
    return {name for cell in re.findall(r"^\| (`.*?) \|", section, re.M) for name in re.findall(r"`(\w+)", cell)}


@pytest.mark.parametrize("name", hloscope.__all__)
def test_every_public_name_is_there_with_its_parameters(name):
    if name.islower():
        (call,) = re.findall(rf"`{name}\((.*?)\)`", PAGE)
        assert re.findall(r"(?:^|, )\**(\w+)", call) == list(inspect.signature(getattr(hloscope, name)).parameters)
    else:
        assert f"`{name}`" in PAGE


def test_the_attributes_are_those_of_the_classes():
    analysis = hloscope.load(SAMPLES / "gpu_healthy")
    assert listed_under("`Analysis`") == {name for name in dir(analysis) if not name.startswith("_")}
    assert listed_under("`Finding`") == {field.name for field in dataclasses.fields(hloscope.Finding)}
