"""Models that are named as on the Hugging Face hub, and those that are not ONNX yet."""

import os
import re
import shlex
from collections.abc import Iterable
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.model.companions import PATTERNS
from ortgrad.settings import Files
from ortgrad.settings.configs import Configs
from ortgrad.settings.files import CONFIG, PLACES, require_package

_NAME = re.compile(
    r"(?P<repo>(?P<owner>\w[\w-]*)/\w[\w.-]*)(:(?P<within>\w[\w.-]*(/\w[\w.-]*)*)/?)?"
)
_FILE_SUFFIXES = ".onnx", ".ort", ".pb", ".pt", ".pth", ".bin", ".safetensors", ".gguf", ".json"
# Optimum cannot tell a local folder's task, so it is told. By how the architecture's name ends.
_TASKS = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMaskedLM": "fill-mask",
    "ForImageClassification": "image-classification",
    "ForSemanticSegmentation": "semantic-segmentation",
    "ForObjectDetection": "object-detection",
    "ForAudioClassification": "audio-classification",
    "ForCTC": "automatic-speech-recognition",
    "WhisperForConditionalGeneration": "automatic-speech-recognition-with-past",
    "VisionEncoderDecoderModel": "image-to-text-with-past",
    "ForConditionalGeneration": "text2text-generation-with-past",
}


class HubName(NamedTuple):
    """`owner/name`, or with a folder or an ONNX file in the repository: `owner/name:within`."""

    repo: str
    within: str = ""

    @staticmethod
    def of(model: object) -> "HubName | None":
        """None for whatever exists here or looks like a path, so that no typo is sent off."""
        if not isinstance(model, str) or not (match := _NAME.fullmatch(model)):
            return None
        is_local = os.path.lexists(match["owner"]) or match["repo"].lower().endswith(_FILE_SUFFIXES)
        return None if is_local else HubName(match["repo"], match["within"] or "")

    def fetch(self, models: Iterable[str]) -> Path:
        """The local folder of `within`, with the settings and whichever of these files exist."""
        names = [name + data for name in models for data in ("", ".data", "_data*")]
        patterns = [at + name for at in PLACES for name in names] + [*PATTERNS]
        within = (PurePosixPath(self.within, pattern).as_posix() for pattern in patterns)
        return _snapshot(self.repo, tuple(within)) / self.within


@cache
def _snapshot(repo: str, patterns: tuple[str, ...]) -> Path:
    try:
        require_package("huggingface_hub")
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(repo, allow_patterns=list(patterns)))
    except Exception as error:  # its HTTP library's errors come through too
        raise OrtgradError(
            f"There is no file or folder {quoted(repo)}, and it cannot be fetched from the Hugging "
            f"Face hub: {quoted(error)}. Check the path or the name."
        ) from error


def export_remedy(folder: Path, repo: str | None = None) -> str | None:
    """The command that makes ONNX of the PyTorch model whose config lies in `folder`, if any."""
    configs = Configs(Files.read(folder, (CONFIG,)))
    if not configs.type:
        return None
    source, out = shlex.quote(repo or str(folder)), shlex.quote(f"{Path(repo or folder).name}-onnx")
    optimum = f"optimum-cli export onnx --model {source}"
    is_multimodal = configs.is_a("ForConditionalGeneration") and not configs.has_decoder
    if is_multimodal or configs.job(is_cross_encoder=False).loss == "causal_lm":
        return (
            "Convert it with onnxruntime-genai's builder (-p fp32 to train more than adapters): "
            f"`python -m onnxruntime_genai.models.builder {'-m' if repo else '-i'} {source} "
            f"-o {out} -p int4 -e cpu`. If the builder lacks its architecture, use Optimum: "
            f"`{optimum} --task text-generation-with-past {out}`."
        )
    task = next((x for ending, x in _TASKS.items() if configs.is_a(ending)), "feature-extraction")
    return f"Convert it with Optimum: `{optimum} --task {task} {out}`."
