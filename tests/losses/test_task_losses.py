"""The losses for speech, segmentation and pairs against PyTorch, in value and gradient."""

import numpy as np
import pytest
import torch
from torch.nn import functional as f

from ortgrad import OrtgradError, losses
from ortgrad.graph.normalize import load
from ortgrad.losses.attach import attach
from ortgrad.settings import Job
from tests.graphs import normal, parse
from tests.losses.test_losses import assert_matches, evaluate, labels, model, served

TEXTS = np.array([[1, 1, 2, -100], [4, -100, -100, -100], [-100] * 4, [3, 2, 3, 3]])


def ctc(x, target, lengths=None, **options):
    lengths = torch.tensor(lengths or [x.shape[1]] * len(x))
    log_p, counts = x.log_softmax(2).transpose(0, 1), (target >= 0).sum(1)
    return f.ctc_loss(log_p, target[target >= 0], lengths, counts, **options)


def dice(p, truth, axes):
    return (1 - (2 * (p * truth).sum(axes) + 1e-5) / ((p + truth).sum(axes) + 1e-5)).mean()


def dice_of_classes(x, t):
    counted = (t >= 0)[:, None]
    return dice(
        x.softmax(1) * counted, f.one_hot(t.clamp(0), 5).movedim(-1, 1) * counted, (0, 2, 3)
    )


def focal(x, t):
    plain = f.cross_entropy(x, t, reduction="none")[t >= 0]
    return (plain * (1 - (-plain).exp()) ** 0.5).mean()


def binary_focal(x, t):
    right = x.sigmoid() * t + (1 - x.sigmoid()) * (1 - t)
    plain = f.binary_cross_entropy_with_logits(x, t, reduction="none")
    return ((0.25 * t + 0.75 * (1 - t)) * plain * (1 - right) ** 2).mean()


def ranking(x, texts):
    others = torch.cat([x[place::texts] for place in range(1, texts)])
    scores = 20 * f.normalize(x[::texts]) @ f.normalize(others).T
    return f.cross_entropy(scores, torch.arange(len(scores)))


def cosine_triplet(x, _):
    return f.triplet_margin_with_distance_loss(
        x[::3],
        x[1::3],
        x[2::3],
        margin=0.2,
        distance_function=lambda a, b: 1 - f.cosine_similarity(a, b),
    )


BITS = (normal(3, 2, 4, 4) > 0.5).astype("f")
NONE = np.zeros(0)
CASES = {
    "ctc": ("ctc", "n,t,5", (4, 9, 5), TEXTS, ctc),
    "ctc, tight": ("ctc", "4,5,5", (4, 5, 5), TEXTS, ctc),
    "ctc, gaps": ("ctc", "n,t,5", (4, 9, 5), TEXTS[:, [0, 3, 1, 2]], ctc),
    "ctc, last blank": (
        losses.CTC(blank=5),
        "n,t,6",
        (4, 9, 6),
        TEXTS,
        lambda x, t: ctc(x, t, blank=5),
    ),
    "ctc, too short": (
        losses.CTC(zero_infinity=True),
        "n,t,5",
        (4, 4, 5),
        TEXTS,
        lambda x, t: ctc(x, t, zero_infinity=True),
    ),
    "dice": ("dice", "n,5,h,w", (3, 5, 4, 2), labels(3, 4, 2), dice_of_classes),
    "dice and cross entropy": (
        losses.Dice(cross_entropy=0.5),
        "n,5,h,w",
        (3, 5, 4, 2),
        labels(3, 4, 2),
        lambda x, t: dice_of_classes(x, t) + 0.5 * f.cross_entropy(x, t),
    ),
    "dice, one score": (
        "dice",
        "n,1,h,w",
        (3, 1, 4, 4),
        BITS[:, :1],
        lambda x, t: dice(x.sigmoid(), t, (0, 2, 3)),
    ),
    "dice, labels": (
        losses.Dice(multilabel=True),
        "n,2,h,w",
        BITS.shape,
        BITS,
        lambda x, t: dice(x.sigmoid(), t, (0, 2, 3)),
    ),
    "focal": (losses.Focal(gamma=0.5), "n,5,h,w", (3, 5, 4, 2), labels(3, 4, 2), focal),
    "focal, labels": (
        losses.Focal(multilabel=True, alpha=0.25),
        "n,2,h,w",
        BITS.shape,
        BITS,
        binary_focal,
    ),
    "pairs": ("multiple_negatives", "n,5", (8, 5), NONE, lambda x, _: ranking(x, 2)),
    "hard negatives": (
        losses.MultipleNegatives(texts=3),
        "n,5",
        (9, 5),
        NONE,
        lambda x, _: ranking(x, 3),
    ),
    "cosine": (
        "cosine_similarity",
        "n,5",
        (6, 5),
        normal(3).repeat(2),
        lambda x, t: f.mse_loss(f.cosine_similarity(x[::2], x[1::2]), t[::2]),
    ),
    "triplet": (
        "triplet",
        "n,5",
        (12, 5),
        NONE,
        lambda x, _: f.triplet_margin_loss(x[::3], x[1::3], x[2::3]),
    ),
    "triplet, cosine": (
        losses.Triplet(margin=0.2, distance="cosine"),
        "n,5",
        (12, 5),
        NONE,
        cosine_triplet,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient(name):
    loss, declared, shape, target, reference = CASES[name]
    x, feed = normal(*shape), {} if target is NONE else {"target": target}
    found = evaluate(model(declared), loss, x=x, **feed)
    assert_matches(found, lambda _, x, t: reference(x, t), x, target)


def test_ctc_stays_accurate_over_many_frames():
    x, target = 3 * normal(2, 500, 5), np.random.default_rng(0).integers(1, 5, (2, 100))
    found = evaluate(model("n,t,5"), "ctc", x=x, target=target)
    exact = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    ctc(exact, torch.tensor(target)).backward()
    np.testing.assert_allclose(found["d_x"], exact.grad, atol=1e-3 * exact.grad.abs().max().item())


def test_a_text_that_its_frames_cannot_hold_has_an_infinite_loss():
    assert evaluate(model("n,t,5"), "ctc", x=normal(4, 4, 5), target=TEXTS)["loss"] == np.inf


MASKED = "m (float[n,t,5] x, int64[n,s] attention_mask) => (float[n,t,5] y) { y = Identity(x) }"


def test_ctc_leaves_out_padded_frames():
    x, lengths = normal(4, 9, 5), [5, 1, 9, 7]
    mask = (np.arange(90) < 10 * np.array(lengths)[:, None] - 3).astype(np.int64)
    for found in (
        evaluate(parse(MASKED), "ctc", x=x, target=TEXTS, attention_mask=mask),
        evaluate(model("n,t,5"), losses.CTC(lengths="n"), x=x, target=TEXTS, n=np.array(lengths)),
    ):
        assert_matches(found, lambda _, x, t: ctc(x, t, lengths), x, TEXTS)


@pytest.mark.parametrize(
    ("name", "loss"), [("audio_input_mask", "ctc"), ("real", losses.CTC(mask="real"))]
)
def test_ctc_counts_the_frames_that_convolutions_make_of_the_real_samples(name, loss):
    source = parse(
        f"""m (float[n,2,s] x, int64[n,s] {name}) => (float[n,t,5] y) {{
            short = Conv<strides=[3]>(x, first)
            frames = Conv<strides=[2], pads=[1, 0]>(short, second)
            mixed = Conv<auto_pad="SAME_UPPER">(frames, second)
            sum = Add(frames, mixed)
            y = Transpose<perm=[0, 2, 1]>(sum)
        }}""",
        first=(first := normal(5, 2, 20, seed=1).astype("f") / 6),
        second=(second := normal(5, 5, 3, seed=2).astype("f") / 4),
    )

    def network(x):
        short = f.pad(f.conv1d(x, torch.tensor(first).to(x), stride=3), (1, 0))
        frames = f.conv1d(short, weight := torch.tensor(second).to(x), stride=2)
        return (frames + f.conv1d(frames, weight, padding=1)).mT

    x, samples = normal(4, 2, 80), np.array([50, 27, 80, 66])
    lengths = [network(torch.zeros(1, 2, n)).shape[1] for n in samples]
    mask = (np.arange(80) < samples[:, None]).astype(np.int64)
    found = evaluate(source, loss, x=x, target=TEXTS, **{name: mask})
    assert_matches(found, lambda _, x, t: ctc(network(x), t, lengths), x, TEXTS)


def transposed(sizes, order, declared=""):
    y = f"float[{declared}] y" if declared else "y"
    return parse(f"m (float[{sizes},5] x) => ({y}) {{ y = Transpose<perm={order}>(x) }}")


def in_a_function(y, target=losses.Target("int64", [None, None])):  # noqa: B008
    return losses.CTC()(y, target)


@pytest.mark.parametrize(
    ("sizes", "order", "loss"),
    [
        ("n,t", [1, 0, 2], "ctc"),
        ("?,?", [1, 0, 2], "ctc"),
        ("n,9", [1, 0, 2], "ctc"),
        ("4,t", [1, 0, 2], "ctc"),
        ("4,9", [1, 0, 2], "ctc"),
        ("n,t", [0, 2, 1], "ctc"),
        ("n,t", [1, 0, 2], in_a_function),
        ("4,4", [1, 0, 2], losses.CTC(time_axis=0)),
        ("4,4", [0, 1, 2], losses.CTC(time_axis=1)),
        ("4,9", [0, 2, 1], losses.CTC(time_axis=2)),
    ],
)
def test_ctc_finds_its_frames_along_any_axis(sizes, order, loss):
    x, texts = normal(4, 9 if "9" in sizes else 4, 5), TEXTS[:, :2]
    assert_matches(
        evaluate(transposed(sizes, order), loss, x=x, target=texts),
        lambda _, x, t: ctc(x, t),
        x,
        texts,
    )


def test_ctc_leaves_out_the_rows_that_fill_a_batch_whose_frames_come_first():
    x = normal(4, 9, 5)
    found = evaluate(transposed("4,t", [1, 0, 2]), "ctc", rows=2, x=x, target=TEXTS)
    assert_matches(found, lambda _, x, t: ctc(x[:2], t[:2]), x, TEXTS)


def test_ctc_asks_for_the_time_axis_where_the_shapes_do_not_tell():
    with pytest.raises(OrtgradError, match="time_axis"):
        attach(load(transposed("4,4", [1, 0, 2])), "ctc")


@pytest.mark.parametrize(("loss", "blank"), [("ctc", 5), (losses.CTC(blank=0), 0)])
def test_the_blank_is_the_models_own_unless_one_is_given(loss, blank):
    x, options = normal(4, 9, 6), served(job=Job("ctc", {"blank": 5}))
    found = evaluate(model("n,t,6"), loss, options=options, x=x, target=TEXTS)
    assert_matches(found, lambda _, x, t: ctc(x, t, blank=blank), x, TEXTS)


@pytest.mark.parametrize("other", ["int64[n,t] real", "float[n,t] real", "int64[n] real"])
def test_ctc_refuses_to_pass_over_what_may_mark_padding(other):
    source = parse(f"m (float[n,t,5] x, {other}) => (float[n,t,5] y) {{ y = Identity(x) }}")
    with pytest.raises(OrtgradError, match='"real" may mark'):
        attach(load(source), "ctc")
    assert list(attach(load(source), losses.CTC(mask=False)).targets) == ["target"]


@pytest.mark.parametrize("other", ["float[n,192] speaker", "float[2,n,8] state", "int64 rate"])
def test_ctc_passes_over_inputs_that_mark_no_padding(other):
    source = parse(f"m (float[n,t,5] x, {other}) => (float[n,t,5] y) {{ y = Identity(x) }}")
    assert list(attach(load(source), "ctc").targets) == ["target"]


MASK = np.array([[1, 1, 0], [0, 1, 1], [1, 1, 1], [1, 0, 0]])


def test_kl_divergence_leaves_out_what_is_masked():
    x, teacher, kept = normal(4, 3, 5), 2 * normal(4, 3, 5)[::-1], MASK.astype(bool)
    teacher[~kept] = np.nan

    def reference(_, x, t):
        return f.kl_div(x[kept].log_softmax(1), t[kept].softmax(1), reduction="batchmean")

    for source, name, mask in [
        (parse(MASKED), "attention_mask", MASK),
        (model("n,t,5"), "kept", MASK.astype("f")),
    ]:
        found = evaluate(
            source, losses.KLDivergence(mask=name), x=x, target=teacher, **{name: mask}
        )
        assert_matches(found, reference, x, teacher)


@pytest.mark.parametrize(
    ("shape", "loss", "message"),
    [
        ("n,5", lambda: "ctc", "frames"),
        ("n,t,5", lambda: losses.CTC(blank=5), "blank"),
        ("n,t,5", lambda: losses.CTC(time_axis=3), "time_axis"),
        ("n,5", lambda: losses.MultipleNegatives(texts=1), "texts"),
        ("n,5", lambda: losses.Triplet(pooling="max"), "Leave out pooling"),
        ("n,t,5", lambda: losses.MSE(mask=True), "a name, or False"),
        ("n,5", lambda: losses.Focal(alpha=0.25), "multilabel"),
        ("n,5", lambda: losses.Triplet(pooling="cls"), "first"),
    ],
)
def test_mistakes(shape, loss, message):
    with pytest.raises(OrtgradError, match=message):
        evaluate(model(shape), loss())
