"""GRPO: its loss against TRL's on the same samples, and its rollouts in a run."""

import json

import numpy as np
import pytest

import ortgrad
from ortgrad import OrtgradError
from ortgrad.callbacks import Callback
from ortgrad.losses import GRPO
from ortgrad.optim import SGD, AdamW, Privacy
from tests.losses.test_preferences import WORDS, language_model, said
from tests.oracle import ON_OLDEST_RUNTIME
from tests.trainer.common import assert_same

PROMPTS = [
    {"prompt": "what is it", "word": "cat"},
    {"prompt": "a dog is", "word": "cat"},
    {"prompt": "what is a tree", "word": "cat"},
    {"prompt": "it is", "word": "cat"},
]


def mentions(completions, word, **_):
    return [text.split().count(wanted) for text, wanted in zip(completions, word, strict=True)]


def grpo(reward=mentions, **settings):
    return GRPO(reward, 4, max_new_tokens=4, **settings)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("base"))


@pytest.mark.slow
def test_rewarded_words_get_likelier_and_the_export_is_a_language_model(base, tmp_path):
    with ortgrad.Trainer(base, grpo(), AdamW(0.05)) as trainer:
        before = trainer.evaluate(PROMPTS)
        history = trainer.fit(PROMPTS, 25, 2, validation=PROMPTS, keep_best=True)
        assert before["reward"] < 1 and trainer.evaluate(PROMPTS)["reward"] > 3
        assert history[0].reward < 1 and history[-1].numbers()["reward"] > 3
        assert trainer.best_epoch.validation["reward"] == max(
            report.validation["reward"] for report in history
        )
        trainer.export(tmp_path / "tuned")
    assert "accuracy" in ortgrad.evaluate(tmp_path / "tuned", [{"text": "it is a cat"}])
    assert ortgrad.evaluate(base, PROMPTS, grpo()) == pytest.approx(before, abs=1e-6)


@pytest.mark.slow
def test_a_resumed_run_samples_the_same_answers(base, tmp_path):
    def trainer():
        return ortgrad.Trainer(base, grpo(beta=0.1), AdamW(0.05), lora=ortgrad.LoRA(2), ema=0.9)

    class Stop(Callback):
        def on_step(self, trainer, report):
            return report.step == 3

    whole, first, second = trainer(), trainer(), trainer()
    whole.fit(PROMPTS, 3, 2)
    first.fit(PROMPTS, 3, 2, checkpoint=tmp_path / "run", callbacks=[Stop()])
    second.fit(PROMPTS, 3, 2, checkpoint=tmp_path / "run", resume=True)
    assert_same(second.parameters, whole.parameters)
    assert [x.reward for x in second.history] == [x.reward for x in whole.history]


def test_a_reward_function_gets_what_trl_gives(base):
    calls = []

    def spy(**given):
        calls.append(given)
        return np.arange(4)

    found = ortgrad.evaluate(base, [{"prompt": said("what is it"), "level": 3}], grpo(spy))
    (given,) = calls
    assert given["prompts"] == 4 * [said("what is it")] and given["level"] == [3] * 4
    for (message,), ids in zip(given["completions"], given["completion_ids"], strict=True):
        words = [WORDS[token] for token in ids if 2 <= token < len(WORDS)]
        assert message == {"role": "assistant", "content": " ".join(words)}
    assert found["reward"] == 1.5
    assert found["completion_length"] == np.mean([*map(len, given["completion_ids"])])


def test_equal_rewards_move_nothing(base):
    trainer = ortgrad.Trainer(
        base, GRPO(lambda prompts: [0.1] * len(prompts), 7), AdamW(1, weight_decay=0)
    )
    before = dict(trainer.parameters)
    trainer.fit(PROMPTS)
    assert_same(trainer.parameters, before)


@pytest.mark.parametrize(
    ("loss", "data", "message"),
    [
        ("grpo", PROMPTS, "needs a reward function"),
        (grpo(lambda completions: 1.0), PROMPTS, "gave .*1.0.* for 16 completions"),
        (grpo(lambda prompts: [np.inf] * len(prompts)), PROMPTS, "a finite number"),
        (grpo(lambda completions, answer: []), PROMPTS, 'takes "answer", but there are only'),
        (grpo(), [{"question": "what", "word": "a"}], '"prompt"'),
        (grpo(), [{"prompt": said("what", "a cat"), "word": "a"}], "ends with the assistant"),
    ],
)
def test_mistakes_are_named(base, loss, data, message):
    with pytest.raises(OrtgradError, match=message):
        ortgrad.evaluate(base, data, loss)


def test_private_training_is_refused(base):
    with pytest.raises(OrtgradError, match="Private training does not work with GRPO"):
        ortgrad.Trainer(base, grpo(), SGD(privacy=Privacy(noise_multiplier=1)))


@pytest.mark.slow
def test_the_command_takes_reward_functions_from_a_file(base, tmp_path, capsys):
    from ortgrad.cli import main

    rewards, data = tmp_path / "rewards.py", tmp_path / "prompts.jsonl"
    rewards.write_text("def one(prompts): return [1] * len(prompts)\n")
    data.write_text("".join(json.dumps(record) + "\n" for record in PROMPTS))
    words = [base, "--data", data, "--reward", f"{rewards}:one", "--json"]
    words += ["--loss-option", "max_new_tokens=3"]
    for command in (["evaluate", *words], ["train", *words, "-o", tmp_path / "tuned"]):
        assert not main([*map(str, command)])
        assert json.loads(capsys.readouterr().out)["reward"] == 1


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    from models import families

    source = families.source("llama3", tmp_path_factory.mktemp("source"))
    return source, families.built("llama3", "cpu-fp32", source, tmp_path_factory.mktemp("llama"))


@pytest.mark.slow
@pytest.mark.skipif(ON_OLDEST_RUNTIME, reason="the builder's file needs a later runtime")
@pytest.mark.parametrize(
    "settings",
    [
        {"beta": 0.5},
        {"beta": 0.5, "loss_type": "grpo", "temperature": 0.7, "scale_rewards": False},
        {"loss_type": "dr_grpo", "reward_weights": [2.0, 0.5]},
    ],
)
def test_losses_are_trls_on_the_same_samples(llama, settings, tmp_path):
    import datasets
    import torch
    import transformers
    import trl

    from models import families

    source, folder = llama
    data = [{"prompt": "5 6 7 8 9"}, {"prompt": "10 11"}]
    samples, losses = [], []

    def evens(completion_ids, **_):
        return [float(sum(token % 2 for token in ids)) for ids in completion_ids]

    def sometimes(completion_ids, **_):
        samples.append(completion_ids)
        return [None if ids[0] % 3 else 0.3 * len(ids) for ids in completion_ids]

    class Record(Callback):
        def on_step(self, trainer, report):
            losses.append((report.loss, report.reward))

    stops = [str(token) for token in range(20, 50)]  # so that the answers differ in length
    loss = GRPO([evens, sometimes], 4, max_new_tokens=8, **settings)
    with ortgrad.Trainer(folder, loss, SGD(0.02)) as trainer:
        trainer.fit(data, 3, 2, shuffle=False, callbacks=[Record()], stop_tokens=stops)
        ours = trainer.predict([{"input_ids": [5, 6, 7]}])["logits"]
    assert len({len(ids) for ids in samples[0]}) > 1

    def replay(prompts, trainer):
        ids = [[*map(int, prompt.split())] for prompt in prompts]
        return {"prompt_ids": ids, "completion_ids": samples.pop(0), "logprobs": None}

    config = trl.GRPOConfig(
        tmp_path,
        **settings,
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=8,
        max_steps=3,
        optim="sgd",
        learning_rate=0.02,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        shuffle_dataset=False,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    theirs = trl.GRPOTrainer(
        network := families.network("llama3", source),
        [evens, sometimes],
        config,
        datasets.Dataset.from_list(data),
        processing_class=transformers.AutoTokenizer.from_pretrained(source),
        rollout_func=replay,
    )
    theirs.train()
    expected = [(x["loss"], x["reward"]) for x in theirs.state.log_history[:3]]
    np.testing.assert_allclose(losses, expected, 1e-3, 1e-5)
    logits = network.eval()(torch.tensor([[5, 6, 7]])).logits
    np.testing.assert_allclose(ours, logits.detach(), atol=1e-3)
