"""DPO and the reward loss on a tiny Llama from onnxruntime-genai's builder, against TRL."""

import numpy as np
import pytest

import ortgrad
from models import families
from ortgrad.callbacks import Callback
from ortgrad.losses import DPO, BradleyTerry
from ortgrad.optim import SGD
from tests.oracle import ON_OLDEST_RUNTIME

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(ON_OLDEST_RUNTIME, reason="the builder's file needs a newer runtime"),
]

TEMPLATE = (
    "{% for m in messages %}<s> {{ 3 if m.role == 'user' else 4 }} {{ m.content }} </s> 5 "
    "{% endfor %}{% if add_generation_prompt %}<s> 4 {% endif %}"
)
RATE, MAX_LENGTH = 0.5, 19
LORA = ortgrad.LoRA(4, targets="all-linear")
RNG = np.random.default_rng(0)


def words(count):
    return "".join(f" {word}" for word in RNG.integers(6, 1000, count))


def said(role, text):
    return [{"role": role, "content": text.strip()}]


# One prompt is too long, one answer is cut, and two answers begin alike.
LENGTHS = [(4, 3, 6), (22, 2, 2), (7, 1, 15), (2, 5, 2), (3, 2, 4)]
TEXTS = [[words(count) for count in lengths] for lengths in LENGTHS]
TEXTS[3][2] = TEXTS[3][1] + TEXTS[3][2]
CHATS = [[said("user", p), said("assistant", a), said("assistant", b)] for p, a, b in TEXTS]
FORMS = {}
for kind, rows in {"texts": TEXTS, "messages": CHATS}.items():
    FORMS[kind] = [{"prompt": p, "chosen": a, "rejected": b} for p, a, b in rows]
    FORMS[f"implicit {kind}"] = [{"chosen": p + a, "rejected": p + b} for p, a, b in rows]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = families.source("llama3", tmp_path_factory.mktemp("source"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def built(source):
    return families.built("llama3", "cpu-fp32", source, source.parent / "built")


def trl_trainer(kind, model, records, source, **settings):
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer

    usual = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}
    config = getattr(trl, f"{kind}Config")(
        source.parent, max_length=MAX_LENGTH, **usual, **settings
    )
    data, tokenizer = Dataset.from_list(records), AutoTokenizer.from_pretrained(source)
    make = getattr(trl, f"{kind}Trainer")
    return make(model, args=config, train_dataset=data, processing_class=tokenizer)


def trl_losses(trainer, epochs):
    import torch

    model, rows, losses = trainer.model.train(), list(trainer.train_dataset), []
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], RATE)
    for start in [*range(0, len(rows), 2)] * epochs:
        loss = trainer.compute_loss(model, trainer.data_collator(rows[start : start + 2]))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


class Losses(Callback, list):
    def on_step(self, trainer, report):
        self.append(report.loss)


def own_losses(trainer, records, epochs):
    losses = Losses()
    trainer.fit(records, epochs, 2, shuffle=False, max_length=MAX_LENGTH, callbacks=[losses])
    return losses


@pytest.mark.parametrize(
    ("form", "loss"),
    [
        ("texts", DPO()),
        ("implicit texts", DPO(loss_type="robust", label_smoothing=0.2, beta=0.3)),
        ("messages", DPO(loss_type="sigmoid_norm", sft_weight=0.1, beta=0.3)),
        ("implicit messages", DPO()),
    ],
)
def test_dpo_has_trls_losses_and_metrics(form, loss, source, built, tmp_path):
    from peft import PeftModel

    trainer = ortgrad.Trainer(built, loss, SGD(RATE), lora=LORA, threads=1)
    trainer.export_adapter(tmp_path, "peft")
    model = PeftModel.from_pretrained(
        families.network("llama3", source), tmp_path, is_trainable=True
    )
    settings = {"loss_type": [loss.loss_type, "sft"], "loss_weights": [1, loss.sft_weight]}
    settings |= {"beta": loss.beta, "label_smoothing": loss.label_smoothing}
    theirs = trl_trainer("DPO", model, FORMS[form], source, **settings)
    expected = trl_losses(theirs, 3)
    assert np.ptp(expected) > 0.05
    np.testing.assert_allclose(own_losses(trainer, FORMS[form], 3), expected, atol=1e-4)

    theirs.compute_loss(model.eval(), theirs.data_collator(list(theirs.train_dataset)))
    found, names = trainer.evaluate(FORMS[form]), ["chosen", "rejected"]
    pairs = {"reward_accuracy": "rewards/accuracies", "reward_margin": "rewards/margins"}
    pairs |= {f"{kind}_{n}": f"{kind}s/{n}" for kind in ("reward", "logp") for n in names}
    for name, their_name in pairs.items():
        assert [found[name]] == pytest.approx(theirs._metrics["eval"][their_name], abs=1e-3)


@pytest.mark.parametrize("form", ["implicit texts", "messages"])
def test_a_reward_model_has_trls_losses_and_its_export_gives_scores(form, source, built, tmp_path):
    import torch
    from transformers import AutoModelForSequenceClassification

    records = [record | {"margin": row / 4} for row, record in enumerate(FORMS[form])]
    options = {"head": ortgrad.Head(1, pooling="last"), "freeze": "head.bias", "threads": 1}
    trainer = ortgrad.Trainer(built, BradleyTerry(center_rewards=0.01), SGD(RATE), **options)
    trainer.weights = {"head.bias": np.zeros(1)}  # which Transformers' head has not
    model = AutoModelForSequenceClassification.from_pretrained(source, num_labels=1)
    model.score.weight.data = torch.from_numpy(trainer.parameters["head.weight"].T.copy())
    theirs = trl_trainer("Reward", model, records, source, center_rewards_coefficient=0.01)
    np.testing.assert_allclose(own_losses(trainer, records, 2), trl_losses(theirs, 2), atol=1e-3)

    trainer.export(tmp_path / "reward")
    expected = model(**theirs.data_collator([theirs.train_dataset[0]])).logits.detach().ravel()
    [pair] = ortgrad.predict(tmp_path / "reward", FORMS[form][:1])
    np.testing.assert_allclose(pair["value"].ravel(), expected, atol=2e-3)
    whole = FORMS[f"implicit {form.split()[-1]}"][0]["chosen"]
    [one] = ortgrad.predict(
        tmp_path / "reward", [{"messages": whole} if form == "messages" else whole]
    )
    assert one["value"] == pytest.approx(expected[0].item(), abs=2e-3)
