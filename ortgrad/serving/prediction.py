"""`predict`: what a model makes of each input, named by that input and labelled."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from inspect import signature
from itertools import groupby
from pathlib import Path
from typing import Any

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.arguments import check_count, check_keywords
from ortgrad.compiler.kernels import Kernels
from ortgrad.data import Dataset, Sampler
from ortgrad.data.kinds import AUDIO_SUFFIXES, IMAGE_SUFFIXES
from ortgrad.data.sources.source import SUFFIXES, matching
from ortgrad.files import StrPath
from ortgrad.generation import Sampling
from ortgrad.generation.graphs import has_decoder
from ortgrad.graph.collector import collector_paused
from ortgrad.graph.names import listing
from ortgrad.graph.normalize import InputShapes
from ortgrad.graph.read import ModelLike
from ortgrad.guard import guarding, innermost
from ortgrad.losses.attach import LossLike
from ortgrad.runtime import Providers, session_options
from ortgrad.serving.continuation import Continuations
from ortgrad.serving.loss import serving_loss
from ortgrad.serving.mask_files import MaskFolder, save_mask
from ortgrad.serving.readouts import Example, Masks, Prediction, readout_of
from ortgrad.serving.served import DATA_OPTIONS, FrozenTask, load_served
from ortgrad.settings import with_options
from ortgrad.trainer.backend import Backend
from ortgrad.trainer.feeding import Feeder
from ortgrad.trainer.generation import Generation
from ortgrad.trainer.inference import Inference

_MEDIA, _DATA = (*IMAGE_SUFFIXES, *AUDIO_SUFFIXES), (*SUFFIXES, ".npz", ".npy", ".gz")
_NEW_TOKENS = 256


class Predictor:
    """Loads a model once. Calling it on inputs yields a dict for each example, batch by batch.

    An input is a data file, a folder, an image or audio file, a text, a list of texts or of such
    files, a list of records, a data frame or arrays. docs/evaluating.md lists the dicts' keys.

    Args:
        model: A file or a folder, bytes, `onnx.ModelProto` or `onnx_ir.Model`.
        loss, loss_options: The loss that the model was trained with, which says how its output is
            read. By default that of the model's job, or else what the output shows.
        output: The one to read, where the model has several.
        top_k: How many of a classifier's likeliest classes to list. By default 5.
        save_masks: A folder in which to write each segmentation mask as a PNG.
        max_new_tokens: For a model that writes text, which it does greedily. By default 256.
        batch_size: By default the model's fixed size, or else 32.
        lora: Adapters to apply: a file from `export_adapter`, or PEFT's folder.
        input_shapes, device, providers, threads, custom_ops, kernels: As for `Trainer`.
        data_options: How to read the inputs, where the model's own settings are not to hold.
    """

    @collector_paused()
    @guarding()
    def __init__(
        self,
        model: ModelLike,
        *,
        loss: LossLike | None = None,
        loss_options: Mapping[str, Any] | None = None,
        output: str | None = None,
        top_k: int | None = None,
        save_masks: StrPath | None = None,
        max_new_tokens: int | None = None,
        batch_size: int | None = None,
        lora: StrPath | None = None,
        input_shapes: InputShapes | None = None,
        device: str = "auto",
        providers: Providers | None = None,
        threads: int | None = None,
        custom_ops: Sequence[StrPath] = (),
        kernels: Kernels = "auto",
        **data_options: Any,
    ) -> None:
        check_keywords(Predictor, data_options, DATA_OPTIONS)
        if top_k is not None:
            check_count("top_k", top_k)
        self._guard, self._options = innermost(), data_options
        self._masks = None if save_masks is None else MaskFolder(save_masks)
        backend = Backend(session_options(device, providers, True, threads, custom_ops, kernels))
        edited, options = load_served(model, backend, output, lora, input_shapes)
        settings = with_options(edited.settings, data_options)
        task = FrozenTask(edited, *serving_loss(edited, settings, loss, loss_options, options))
        self._feeder, self._inference = Feeder(task), Inference(task, backend, {}, ())
        self._feeder.read_files(data_options)
        self._batch_size = self._feeder.batch_size(batch_size, 1)
        self._reads_text = not any(x.is_float for x in task.model.inputs.values())
        self._readout = self._continuations = None
        if has_decoder(task.model) or task.objective.example.causal_lm:
            if top_k is not None or self._masks:
                raise OrtgradError(
                    "The model writes text. Leave out top_k (--top-k) and save_masks "
                    "(--save-masks). To sample, use ortgrad generate."
                )
            generation = Generation(task, backend, {}, self._feeder)
            sampling = Sampling(_NEW_TOKENS if max_new_tokens is None else max_new_tokens)
            self._continuations = Continuations(
                generation, self._feeder, sampling, self._batch_size, data_options
            )
            return
        if max_new_tokens is not None:
            raise OrtgradError(
                "The model generates no text. Leave out max_new_tokens (--max-new-tokens)."
            )
        self._readout = readout = readout_of(task, settings, top_k)
        if isinstance(readout, Masks) and settings.image.crop == "auto":  # all of it is segmented
            self._feeder.options = replace(self._feeder.options, image_crop=None)
        if self._masks and not isinstance(readout, Masks):
            raise OrtgradError(
                "The model gives no class for each pixel. Leave out save_masks (--save-masks)."
            )
        self._session = self._inference.session(task.graph_of(readout.tensors))
        if labels := [name for name in self._session.inputs if name in task.targets]:
            raise OrtgradError(
                f"The loss reads its output by {listing(labels)}, which only labelled data has. "
                "Give a loss that does not (--loss-option)."
            )

    def __call__(self, *inputs: Any) -> Iterator[Prediction]:
        """Every input is opened and checked before the first prediction is made."""
        with guarding(self._guard), guarding() as guard:
            sources = list(self._sources(inputs))
            opened = [self._feeder.open(x, self._options, labelled=False) for x in sources]
            names = [data.names() or () for data in opened]
            images = [self._images(*pair) for pair in zip(sources, names, strict=True)]
            every_image = (path for own in images for path in own.values())
            mask_files = self._masks.plan(every_image) if self._masks else {}

        def predictions() -> Iterator[Prediction]:
            for source, data, own, files in zip(sources, opened, names, images, strict=True):
                is_told = not own and len(sources) > 1 and isinstance(source, str | os.PathLike)
                for row, (result, image) in enumerate(self._results(source, data, own, files)):
                    found: Prediction = {"input": own[row] if row < len(own) else row}
                    found |= {"file": os.fspath(source)} if is_told else {}
                    found |= result
                    if self._masks:
                        with guarding(self._guard), guarding(guard):
                            path = mask_files[image] if image else self._masks.next_numbered()
                            save_mask(found["mask"], path)
                        found["mask_file"] = str(path)
                    yield found

        return predictions()

    def _results(
        self, source: Any, data: Dataset, names: Sequence[str], images: Mapping[str, Path]
    ) -> Iterator[tuple[Prediction, Path | None]]:
        if self._continuations:
            return (({"text": text}, None) for text in self._continuations(source, data))
        readout = self._readout
        assert readout
        return ((readout.read(x), x.image) for x in self._examples(data, names, images))

    def _images(self, source: Any, names: Sequence[str]) -> dict[str, Path]:
        """The files that are to be segmented. A data file names them from its own folder."""
        if not isinstance(self._readout, Masks):
            return {}
        is_file = isinstance(source, str | os.PathLike) and Path(source).is_file()
        paths = {name: Path(source).parent / name if is_file else Path(name) for name in names}
        return {name: path for name, path in paths.items() if path.is_file()}

    def _sources(self, inputs: Sequence[Any]) -> Iterator[Any]:
        """Texts that follow one another share batches, and so do images and recordings."""
        for kind, group in groupby(inputs, self._kind):
            if kind == "data":
                yield from (x for x in group if not (isinstance(x, list) and not x))
            else:
                yield list(map(os.fspath, group))

    def _kind(self, given: Any) -> str:
        if not isinstance(given, str | os.PathLike):
            return "data"
        name = os.fspath(given).lower()
        if os.path.lexists(given):
            return "media" if name.endswith(_MEDIA) and not os.path.isdir(given) else "data"  # noqa: PTH112
        if name.endswith(_DATA) and "\0" not in name and matching(Path(given)):  # shards by a glob
            return "data"
        is_folder = name.endswith("/") and len(name.split()) == 1 and "://" not in name
        is_path = is_folder or name.endswith((*_MEDIA, *_DATA)) or not isinstance(given, str)
        if is_path or not self._reads_text:
            remedy = ", or if it is a text, give it in a list (--text)" * self._reads_text
            raise OrtgradError(
                f"There is no file or folder {quoted(given)}. Check the path{remedy}."
            )
        return "text"

    def _examples(
        self, data: Dataset, names: Sequence[str], images: Mapping[str, Path]
    ) -> Iterator[Example]:
        """In the data's order, each as soon as it and all before it have been run."""
        waiting: dict[int, Example] = {}
        due = 0
        for batch, places in data.batches_by_length(Sampler(self._batch_size)):
            outputs = self._inference.outputs(self._session, self._feeder.filled(batch.arrays))
            for row, place in enumerate(places.tolist()):
                name = names[place] if place < len(names) else None
                image = images.get(name or "")
                waiting[place] = Example(name, image, row, batch.rows, batch.arrays, outputs)
            while due in waiting:
                yield waiting.pop(due)
                due += 1


def predict(model: ModelLike, inputs: Any, **options: Any) -> list[Prediction]:
    """A dict for each example, with its "input" and its label, entities, value, text or embedding.

    `Predictor` describes the inputs and the options.
    """
    own = [name for name in signature(Predictor).parameters if name != "data_options"]
    check_keywords(predict, options, [*own, *DATA_OPTIONS])
    return list(Predictor(model, **options)(inputs))
