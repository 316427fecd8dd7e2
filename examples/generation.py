"""Greedy decoding with Optimum's files in plain ONNX Runtime sessions, with the KV cache."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from examples.common import plain_session


class Generator:
    """Runs `encoder_model.onnx` and `decoder_model_merged.onnx`, wherever in `folder` they are."""

    def __init__(self, folder: Path) -> None:
        self.encoder, self.decoder = (
            plain_session(next(folder.glob(f"**/{name}.onnx")))
            for name in ("encoder_model", "decoder_model_merged")
        )

    def __call__(
        self, inputs: Mapping[str, np.ndarray], start: Sequence[int], end: int, most: int = 24
    ) -> list[int]:
        """The tokens that follow `start`, for one example."""
        (states,) = self.encoder.run(["last_hidden_state"], inputs)
        feeds = {"encoder_hidden_states": states, "input_ids": np.array([start])}
        if "attention_mask" in inputs:
            feeds["encoder_attention_mask"] = inputs["attention_mask"]
        caches = [x for x in self.decoder.get_inputs() if x.name.startswith("past_key_values")]
        feeds |= {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in caches}
        tokens: list[int] = []
        while len(tokens) < most:
            # Keys and values of the encoder's states are computed in the first pass alone.
            names = [x.name for x in caches if not tokens or ".decoder." in x.name]
            outputs = [name.replace("past_key_values", "present") for name in names]
            feeds["use_cache_branch"] = np.array([bool(tokens)])
            logits, *present = self.decoder.run(["logits", *outputs], feeds)
            if (token := int(logits[0, -1].argmax())) == end:
                break
            tokens.append(token)
            feeds |= dict(zip(names, present, strict=True), input_ids=np.array([[token]]))
        return tokens
