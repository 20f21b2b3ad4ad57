from hypothesis import given
from hypothesis import strategies as st

from nemo_like_aligner.distributed.parallel_config import ParallelConfig


@given(st.integers(1, 9), st.integers(0, 40))
def test_stages_share_the_layers_evenly(pp, extra_layer_count):
    stages = ParallelConfig(pp, pp=pp).get_stage_layers(pp + extra_layer_count)
    assert [layer for stage in stages for layer in stage] == list(range(pp + extra_layer_count))
    assert max(map(len, stages)) - min(map(len, stages)) <= 1
