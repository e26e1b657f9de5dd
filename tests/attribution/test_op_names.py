import pytest

from hloscope.frameworks.names import op_family


@pytest.mark.parametrize(
    ("op_name", "family"), [("a/GatherV2", "GatherV2"), ("a/GatherV2_3", "GatherV2"), ("MatMul_1_2", "MatMul")]
)
def test_only_the_counter_is_taken_off_an_ops_name(op_name, family):
    assert op_family(op_name) == family
