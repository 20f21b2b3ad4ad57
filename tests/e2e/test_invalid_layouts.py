"""An invalid layout raises an error that lists the valid ones."""

import pytest

from nemo_like_aligner import UserError, cli
from tests.models import make_model


@pytest.mark.parametrize(
    ("devices", "tp", "pp", "message"),
    [
        (2, 2, 1, "TP 2 does not divide the model's 3 KV groups.*TP 1 x PP 1 x DP 2, TP 1 x PP 2 x DP 1.*\\[1, 3\\]"),
        (3, 3, 2, "needs a multiple of 6 devices, not 3.*TP 1 x PP 3 x DP 1, TP 3 x PP 1 x DP 1"),
        (5, 1, 5, "PP 5 is more than the model's 4 layers"),
    ],
)
def test_an_invalid_layout_fails_before_weights_load(devices, tp, pp, message, tmp_path):
    make_model(tmp_path, hidden_size=48, num_attention_heads=6, num_key_value_heads=3)
    (tmp_path / "model.safetensors").unlink()
    layout = [f"model.tensor_model_parallel_size={tp}", f"model.pipeline_model_parallel_size={pp}"]
    keys = [f"pretrained_checkpoint.restore_from_path={tmp_path}", "prompt=a", "trainer.accelerator=cpu"]
    with pytest.raises(UserError, match=message):
        cli.run("generate", [*keys, f"trainer.devices={devices}", *layout])
