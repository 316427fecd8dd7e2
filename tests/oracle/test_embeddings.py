"""Embeddings train and are measured as in Sentence Transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses as theirs
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

import ortgrad
from ortgrad.trainer import retrieval
from tests.oracle.networks import WIDTH, save

pytestmark = pytest.mark.slow

WORDS = [f"w{i}" for i in range(60)]
PROMPTS = {"query": "w1 ", "document": "w2 w3 "}
NESTED = {"matryoshka_dims": [4, WIDTH, 8], "matryoshka_weights": [2, 1, 0.5]}
TABLE = "embeddings.word_embeddings.weight"


def texts(count, seed):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.integers(3, 12))) for _ in range(count)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save(folder := tmp_path_factory.mktemp("model"), "BertModel")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer({x: i for i, x in enumerate(tokens)}).save_pretrained(folder)
    modules = [Transformer(str(folder)), Pooling(WIDTH, pooling_mode="mean")]
    model = SentenceTransformer(modules=modules, prompts=PROMPTS, device="cpu")
    model.save(str(folder), create_model_card=False)
    return folder


def loaded(folder):
    return SentenceTransformer(str(folder), device="cpu").eval()


@pytest.mark.parametrize(
    ("name", "options", "make", "count", "accumulate"),
    [
        ("multiple_negatives", {}, theirs.MultipleNegativesRankingLoss, 5, 1),
        ("multiple_negatives", {}, theirs.CachedMultipleNegativesRankingLoss, 4, 3),
        ("multiple_negatives", NESTED, theirs.CachedMultipleNegativesRankingLoss, 2, 3),
        ("triplet", NESTED | {"margin": 5}, theirs.TripletLoss, 3, 1),
        ("cosine_similarity", NESTED, theirs.CosineSimilarityLoss, 2, 1),
    ],
)
def test_the_loss_and_its_gradient(folder, name, options, make, count, accumulate):
    model, columns, scores = loaded(folder), [texts(9, i) for i in range(count)], torch.rand(9)
    loss = theirs.MatryoshkaLoss(model, make(model), **NESTED) if options else make(model)
    prompts = PROMPTS["query"], *[PROMPTS["document"]] * (count - 1)
    features = [model.preprocess([p + x for x in y]) for p, y in zip(prompts, columns, strict=True)]
    (wanted := loss(features, scores)).backward()

    records = [
        {"anchor": a, "positive": b}
        | ({"score": score} if name == "cosine_similarity" else {"negatives": others})
        for score, a, b, *others in zip(scores.tolist(), *columns, strict=True)
    ]
    how = {"loss_options": options, "accumulate": accumulate, "threads": 1}
    trainer = ortgrad.Trainer(folder, name, ortgrad.optim.SGD(1.0), **how)
    before = trainer.parameters[TABLE]
    [epoch] = trainer.fit(records, 1, 9 // accumulate)
    assert epoch.loss == pytest.approx(wanted.item(), rel=1e-4)
    gradient = model[0].auto_model.get_parameter(TABLE).grad
    np.testing.assert_allclose(before - trainer.parameters[TABLE], gradient, atol=1e-4)


@pytest.mark.parametrize("has_corpus", [False, True])
def test_the_retrieval_metrics(folder, has_corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(retrieval, "_SORTED_BATCHES", 2)
    monkeypatch.setattr(retrieval, "_DOCUMENTS_AT_ONCE", 7)
    queries, others, relevant = texts(20, 0), texts(60, 1), {}
    records = [
        {"query": (query := queries[i * i % 20]), "positive": f"{query} {x}", "negative": x}
        for i, x in enumerate(others[:30])
    ]
    for record in records:
        relevant.setdefault(record["query"], set()).add(record["positive"])
    documents = [x["positive"] for x in records] + others[: 60 if has_corpus else 30]
    lines = (dict(zip(["title", "text"], x.split(" ", 1), strict=True)) for x in documents[20:])
    (corpus := tmp_path / "corpus.jsonl").write_text("\n".join(map(json.dumps, lines)))

    wanted, ks = {}, [1, 3, 10, 100]
    for size, suffix in (None, ""), (8, "_dim8"):
        sides = {x: x for x in relevant}, {x: x for x in documents}
        at_k = dict.fromkeys(["mrr_at_k", "ndcg_at_k", "precision_recall_at_k"], ks)
        evaluator = InformationRetrievalEvaluator(*sides, relevant, truncate_dim=size, **at_k)
        found = evaluator(loaded(folder))
        names = [f"{kind}@{k}" for kind in ("ndcg", "mrr", "recall") for k in ks]
        wanted |= {name + suffix: found[f"cosine_{name}"] for name in names}
    options = {"batch_size": 4, "threads": 1}
    plain = ortgrad.evaluate(folder, records, **options)
    options |= {"corpus": corpus} if has_corpus else {}
    found = ortgrad.evaluate(folder, records, metrics=[*wanted], **options)
    assert found == pytest.approx(plain | wanted, rel=1e-5)
