"""The table of the wide benchmark."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from scripts.benchmark.wide import embeddings, gradients, serving, training, workloads
from scripts.benchmark.wide.contest import Contest, Setup
from scripts.benchmark.workloads import WORKLOADS, Workload


@dataclass(frozen=True)
class Row:
    what: str
    contest: Callable[[Workload, Setup], Contest]
    workload: Workload
    goal: float = 1.2  # the least speed over the best peer


_SMALL_MLP, _MLP = WORKLOADS["mlp-small"], WORKLOADS["mlp-large"]
_MINILM = replace(WORKLOADS["minilm"], title="MiniLM-L6")
_step = partial(Row, "A step", training.step)
_converted = partial(Row, "A converted step", training.converted_step, goal=1)
_private = partial(Row, "A private step", training.private_step)
_validate = partial(Row, "`Trainer.evaluate`", serving.validate)
_function = partial(Row, "`Function`", gradients.function)
_module = partial(Row, "`OnnxModule`", gradients.onnx_module)
_per_example = partial(Row, "`per_example_gradients`", gradients.per_example)
_check = partial(Row, "`check_gradients`", gradients.check)

ROWS = {
    "step-graph": _step(workloads.GRAPH),
    "step-3d": _step(workloads.VOLUMES),
    "step-unet": _step(workloads.UNET),
    "step-einsum": _step(workloads.EINSUM),
    "step-sinks": _step(workloads.SINKS),
    "step-soft-cap": _step(workloads.SOFT_CAP),
    "step-t5": _step(workloads.T5),
    "step-vit": _step(workloads.VIT),
    "step-swin": _step(workloads.SWIN),
    "step-convnext": _step(workloads.CONVNEXT),
    "step-densenet": _step(workloads.DENSENET),
    "step-regnet": _step(workloads.REGNET),
    "step-gru": _step(workloads.GRU),
    "step-audio": _step(workloads.AUDIO),
    "step-recommender": _step(workloads.RECOMMENDER),
    "converted-mobilenet": _converted(WORKLOADS["mobilenetv2"]),
    "converted-bert": _converted(workloads.BERT),
    "private-mlp": _private(_MLP),
    "private-cnn": _private(workloads.CNN),
    "pairs-step": Row("A step on 32 pairs of texts", embeddings.step, _MINILM),
    "pairs-cached": Row(
        "A cached step on 4×32 pairs", partial(embeddings.step, accumulate=4), _MINILM
    ),
    "pairs-retrieval": Row("nDCG, MRR and recall for 512 pairs", embeddings.retrieve, _MINILM),
    "fit-images": Row("`fit` on 96 JPEGs", training.fit_images, workloads.RESNET),
    "fit-text": Row("`fit` on 64 texts", training.fit_text, workloads.BERT),
    "fit-table": Row("`fit` on 12,800 rows of CSV", training.fit_table, _SMALL_MLP),
    "command": Row("`ortgrad train`, for one step", training.command, _SMALL_MLP),
    "evaluate-llama": _validate(WORKLOADS["llama"]),
    "evaluate-gpt2": _validate(WORKLOADS["distilgpt2"]),
    "evaluate-resnet": _validate(workloads.RESNET),
    "evaluate-files": Row("`evaluate`, with loading, 32 batches", serving.evaluate, workloads.BERT),
    "predict-text": Row(
        "`Predictor`, 1 text", partial(serving.predict_texts, count=1), workloads.BERT
    ),
    "predict-texts": Row("`Predictor`, 64 texts", serving.predict_texts, workloads.BERT),
    "predict-images": Row("`Predictor`, 32 JPEGs", serving.predict_images, workloads.RESNET),
    "function-small": _function(_SMALL_MLP),
    "function-large": _function(workloads.RESNET),
    "module-small": _module(_SMALL_MLP),
    "module-large": _module(workloads.BERT),
    "module-vmap": Row("`OnnxModule` under `vmap`", gradients.module_under_vmap, workloads.CNN),
    "per-example-cnn": _per_example(workloads.CNN),
    "per-example-bert": _per_example(workloads.TINY_BERT),
    "jvp": Row("`jvp`", gradients.jvp, workloads.CONVNEXT),
    "hvp": Row("`hvp`", gradients.hvp, _MLP),
    "jacobian": Row("`jacobian`", gradients.jacobian, workloads.TALL),
    "check-mlp": _check(_MLP),
    "check-bert": _check(workloads.TINY_BERT),
}
