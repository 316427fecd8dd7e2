"""Loading the frozen model that another learns from, or is held near."""

import json

from gradient_builders.errors import OrtgradError
from ortgrad.graph.graph import Graph
from ortgrad.graph.read import ModelLike
from ortgrad.model.edits import EditedModel, load_edited
from ortgrad.model.repairs import Repairs

_AS_IS = Repairs(tie=False, untie=False)  # a teacher has no gradient, so it needs no repairs


def load_teacher(source: ModelLike | None, student: EditedModel) -> Graph | None:
    if source is None:
        return None
    teacher = load_edited(source, repairs=_AS_IS, padding_idx=False)
    if "input_ids" in teacher.graph.inputs:
        theirs, ours = _vocabulary(teacher), _vocabulary(student)
        if theirs and ours and theirs != ours:
            raise OrtgradError(
                "The teacher's tokenizer has another vocabulary than the model's, so the same "
                "token ids would mean other texts to it. Choose a teacher of the same family."
            )
    return teacher.inference()


def _vocabulary(model: EditedModel) -> object:
    """Without the added tokens, which a chat model has more of than its base."""
    try:
        vocabulary = json.loads(model.settings.text.definition or "")["model"]["vocab"]
        return [token for token, _ in vocabulary] if isinstance(vocabulary, list) else vocabulary
    except (ValueError, KeyError, TypeError):  # reading the data reports a broken tokenizer
        return None
