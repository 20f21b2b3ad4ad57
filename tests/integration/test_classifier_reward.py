"""The `classifier` reward function, on a pretrained model."""

import pytest
from transformers import pipeline

from nemo_like_aligner.rewards.classifier import Classifier

MODEL_ID = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def test_probabilities_match_transformers_and_a_long_text_is_truncated_on_the_left():
    texts = ["What a fine film.", "Dull.", "It has its moments, I suppose"]
    predictions = pipeline("text-classification", MODEL_ID, top_k=None)(texts)
    expected = [{x["label"]: x["score"] for x in row}["POSITIVE"] for row in predictions]
    responses = [*texts, "awful " * 600 + "great " * 600, ""]
    *scores, long_score, empty_score = Classifier(MODEL_ID, "POSITIVE").batch([""] * 5, responses, None)
    assert scores == pytest.approx(expected, abs=1e-4) and long_score > 0.5 and 0 < empty_score < 1
    with pytest.raises(ValueError, match="NEGATIVE, POSITIVE"):
        Classifier(MODEL_ID)
