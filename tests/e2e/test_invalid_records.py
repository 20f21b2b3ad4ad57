"""A training command validates its data first."""

import pytest

from nemo_like_aligner import cli
from nemo_like_aligner.common.errors import UserError
from tests.models import write_records


def test_a_bad_record_is_reported_before_the_model_loads(policy, tmp_path, capfd):
    data = write_records(tmp_path / "a.jsonl", [{"chosen": "a b", "rejected": "a c"}, {"chosen": "a"}])
    keys = [f"pretrained_checkpoint.restore_from_path={policy}", f"model.data.data_prefix.train={data}"]
    with pytest.raises(UserError, match=r"a\.jsonl, line 2: `rejected` is missing"):
        cli.run("train_gpt_dpo", keys)
    assert "rank 0 on" not in capfd.readouterr().err
