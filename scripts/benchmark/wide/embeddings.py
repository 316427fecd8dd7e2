"""Contests beside Sentence Transformers: the published MiniLM, on names and their docstrings."""

from typing import Any

import torch

import ortgrad
from examples.common import read_json_lines
from examples.pairs import write_pairs
from models import hub
from scripts.benchmark.wide.contest import Contest, Setup
from scripts.benchmark.workloads import Workload

PEER = "Sentence Transformers"
_RATE, _BATCH_SIZE = 2e-6, 32


def _sides(setup: Setup, count: int, **options: Any) -> tuple[ortgrad.Trainer, Any, list[dict]]:
    """A trainer, the same network without dropout, and pairs that share no text."""
    from sentence_transformers import SentenceTransformer
    from transformers import BertTokenizer

    tokenizer, folder = hub.minilm_path("tokenizer.json"), setup.folder / "minilm"
    hub.minilm_module().save_pretrained(folder)
    BertTokenizer.from_pretrained(tokenizer.parent).save_pretrained(folder)
    model = SentenceTransformer(str(folder), device="cpu").eval()
    options |= {"device": "cpu", "threads": setup.threads}
    optimizer = ortgrad.optim.AdamW(_RATE)
    trainer = ortgrad.Trainer(tokenizer.parent, "multiple_negatives", optimizer, **options)
    pairs = read_json_lines(write_pairs(setup.folder)[0])
    for key in ("anchor", "positive"):
        pairs = list({pair[key].lower(): pair for pair in pairs}.values())
    return trainer, model, pairs[:: len(pairs) // count][:count]


def step(_: Workload, setup: Setup, accumulate: int = 1) -> Contest:
    """From texts to an update. With `accumulate`, both cache gradients for as many rows at once."""
    from sentence_transformers.sentence_transformer import losses

    trainer, model, pairs = _sides(setup, _BATCH_SIZE * accumulate, accumulate=accumulate)
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, fused=True)
    loss = losses.MultipleNegativesRankingLoss(model)
    if accumulate > 1:
        loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2 * _BATCH_SIZE)

    def theirs() -> float:
        optimizer.zero_grad()
        value = loss([model.preprocess([pair[key] for pair in pairs]) for key in pairs[0]], None)
        value.backward()
        optimizer.step()
        return value.item()

    return Contest(lambda: trainer.fit(pairs, 1, _BATCH_SIZE)[-1].loss, {PEER: theirs}, trains=True)


def retrieve(_: Workload, setup: Setup, count: int = 512) -> Contest:
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    names = ["ndcg@10", "mrr@10", "recall@10"]
    trainer, model, pairs = _sides(setup, count, metrics=names)
    queries, corpus = ({str(i): pair[key] for i, pair in enumerate(pairs)} for key in pairs[0])
    evaluator = InformationRetrievalEvaluator(
        queries, corpus, {i: {i} for i in queries}, map_at_k=[10]
    )
    return Contest(
        lambda: [*map(trainer.evaluate(pairs).get, names)],
        {PEER: lambda: [*map(evaluator(model).get, (f"cosine_{name}" for name in names))]},
        tolerance=5e-3,  # nearly equal scores may change places
    )
