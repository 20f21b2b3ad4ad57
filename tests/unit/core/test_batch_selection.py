from dataclasses import replace

import torch

from nemo_like_aligner.core.batch import Batch


def test_selected_rows_can_still_fetch_their_top_k_columns():
    batch = replace(Batch.from_rows([[1, 2], [3], [4, 5]]), fetch_top_k_columns=lambda x: {"ids": x.tokens})
    selected = batch.filter_rows(torch.tensor([False, True, True])).select([1, 0])
    assert selected.fetch_top_k_columns(selected)["ids"].tolist() == [4, 5, 3]
