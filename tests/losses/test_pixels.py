"""Coarse scores are upsampled to their mask, as Transformers' segmentation models do it."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional as f

import ortgrad
from gradient_builders.core import topological
from ortgrad import OrtgradError, losses
from ortgrad.graph.normalize import load
from ortgrad.losses.attach import attach
from tests.graphs import normal, parse
from tests.losses.test_losses import assert_matches, evaluate, labels
from tests.losses.test_task_losses import dice_of_classes, focal
from tests.trainer.common import trainer

X, KERNEL = normal(2, 3, 8, 12), normal(5, 3, 4, 4) / 7
CLASSES, BITS = labels(2, 8, 12), (normal(2, 5, 8, 12, seed=1) > 0).astype("f")
FED = {"follows_data": True}


def network(sizes="n,3,h,w", last="Identity"):
    return parse(
        f"m (float[{sizes}] x) => (y) {{ z = Conv<strides=[4, 4]>(x, kernel) y = {last}(z) }}",
        kernel=KERNEL,
    )


def upsampled(x, size, kernel=KERNEL):
    scores = f.conv2d(x, torch.as_tensor(kernel), stride=4)
    return f.interpolate(scores, size, mode="bilinear", align_corners=False)


@pytest.mark.parametrize("sizes", ["n,3,h,w", "2,3,8,12"])
@pytest.mark.parametrize(
    ("loss", "target", "reference"),
    [
        ("cross_entropy", CLASSES, f.cross_entropy),
        ("cross_entropy", labels(2, 2, 3), f.cross_entropy),
        ("cross_entropy", labels(2, 11, 7), f.cross_entropy),
        ("dice", CLASSES, dice_of_classes),
        (losses.Focal(gamma=0.5), CLASSES, focal),
        ("bce_with_logits", BITS, f.binary_cross_entropy_with_logits),
    ],
)
def test_value_and_gradient(loss, target, reference, sizes):
    found = evaluate(network(sizes), loss, options=FED, x=X, target=target)
    assert_matches(found, lambda _, x, t: reference(upsampled(x, t.shape[-2:]), t), X, target)


def test_the_classes_may_come_last():
    source = network(last="Transpose<perm=[0, 2, 3, 1]>")
    found = evaluate(source, "cross_entropy", x=X, target=CLASSES)
    assert_matches(found, lambda _, x, t: f.cross_entropy(upsampled(x, (8, 12)), t), X, CLASSES)


@pytest.mark.parametrize("sizes", ["n,3,h,w", "3,3,8,12"])
def test_metrics_judge_every_pixel_of_the_mask(sizes):
    def right(scores, target):
        return (scores.argmax(1) == target).mean()

    found = trainer(network(sizes), "cross_entropy", metrics=[right]).evaluate((X, CLASSES))
    expected = (upsampled(torch.tensor(X), (8, 12)).argmax(1).numpy() == CLASSES)[CLASSES >= 0]
    assert (found["accuracy"], found["right"]) == pytest.approx([expected.mean()] * 2)


def test_each_example_has_its_own_gradient():
    found = trainer(network(), "cross_entropy").per_example_gradients((X, CLASSES))["kernel"]
    kernel = torch.tensor(KERNEL, requires_grad=True)
    scores = upsampled(torch.tensor(X[1:]), (8, 12), kernel)
    f.cross_entropy(scores, torch.tensor(CLASSES[1:])).backward()
    np.testing.assert_allclose(found[1], kernel.grad, rtol=1e-4, atol=1e-6)


def test_a_mask_that_is_coarser_than_the_scores_is_refused():
    with pytest.raises(OrtgradError, match="target must have the shape"):
        trainer(network("n,3,8,12"), "cross_entropy").step((X, labels(2, 3, 2)))


@pytest.mark.parametrize(
    "source",
    [
        parse("m (float[n,3,h,w] x) => (y) { y = Neg(x) }"),
        parse("m (float[n,3,8,12] x) => (y) { y = Conv(x, k) }", k=normal(5, 3, 1, 1)),
        parse("m (float[n,3,4,4] x) => (y) { y = Conv(x, k) }", k=KERNEL),  # a classifier
        parse("m (double[n,3,h,w] x) => (y) { y = Transpose<perm=[0, 1, 3, 2]>(x) }"),
    ],
)
def test_nothing_is_added_where_there_is_nothing_to_upsample(source):
    nodes = topological([attach(load(source), "cross_entropy", **FED).loss])
    assert "Resize" not in {node.op_type for node in nodes}


def test_a_converted_step_keeps_its_fixed_sizes(tmp_path):
    ortgrad.convert(network("n,3,8,12"), tmp_path, loss="cross_entropy")
    target = next(x for x in onnx.load(tmp_path / "step.onnx").graph.input if x.name == "target")
    assert [size.dim_value for size in target.type.tensor_type.shape.dim[1:]] == [2, 3]
