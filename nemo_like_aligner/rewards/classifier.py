"""The `classifier` reward: the output of any text classifier that transformers can load."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from nemo_like_aligner.rewards.functions import register_reward


@register_reward("classifier")
class Classifier:
    """The probability of `label`, or a single-output model's raw output. Long texts are truncated on the left."""

    def __init__(
        self, model: str, label: Any = None, with_prompt: bool = False, batch_size: int = 16, device: str = "cpu"
    ) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model, truncation_side="left", trust_remote_code=False)
        classifier, loading_info = AutoModelForSequenceClassification.from_pretrained(
            model, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        if loading_info["missing_keys"]:
            raise ValueError(f"{model} is not a trained classifier: it lacks {min(loading_info['missing_keys'])}")
        self._model, self._with_prompt, config = classifier.to(device), with_prompt, classifier.config
        columns = {key: index for index, name in config.id2label.items() for key in (index, name)}
        if label not in columns and (label is not None or config.num_labels > 1):
            raise ValueError(f"`label` must be one of {', '.join(config.id2label.values())}")
        self._column = columns.get(label, 0)
        can_pad = config.pad_token_id is not None and config.pad_token_id == self._tokenizer.pad_token_id
        self._batch_size = batch_size if can_pad else 1
        self._max_tokens = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 2**20))

    @torch.no_grad()
    def batch(self, prompts: Sequence[Any], responses: Sequence[str], fields: object) -> list[float]:
        texts = [self._format_text(prompt, response) for prompt, response in zip(prompts, responses, strict=True)]
        scores = torch.empty(len(texts))
        options = {"padding_side": "right", "truncation": True, "max_length": self._max_tokens, "return_tensors": "pt"}
        for rows in torch.tensor([len(text) for text in texts]).argsort(stable=True).split(self._batch_size):
            inputs = self._tokenizer([texts[row] or " " for row in rows], padding=len(rows) > 1, **options)
            logits = self._model(**inputs.to(self._model.device)).logits.cpu()
            is_single_label = self._model.config.problem_type != "multi_label_classification"
            outputs = logits if logits.shape[1] == 1 else logits.softmax(1) if is_single_label else logits.sigmoid()
            scores[rows] = outputs[:, self._column]
        return scores.tolist()

    def _format_text(self, prompt: Any, response: str) -> str:
        if not self._with_prompt:
            return response
        prefix = prompt if isinstance(prompt, str) else "".join(f"{turn['content']}\n\n" for turn in prompt)
        return prefix + response
