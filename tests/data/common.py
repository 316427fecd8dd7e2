import numpy as np

from ortgrad.data import DataOptions, Field, Sampler, open_data

X = Field("x", np.float32, ("batch", 2))
LABEL = Field("target", np.int64, ("batch",), valid=range(3), ignore_index=-100, target=True)
IDS = Field("input_ids", np.int64, ("batch", "length"), valid=range(8))
VOCABULARY = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "good", "bad", "very", "film"]


def arrays(rows=10):
    """Row i holds 2i and 2i + 1, so a batch shows where its rows came from."""
    x = np.arange(2 * rows, dtype=np.float32).reshape(rows, 2)
    return {"x": x, "target": np.arange(rows) % 3}


def read(source, fields=(X, LABEL), **options):
    """All rows in one batch, and the options as found."""
    data = open_data(source, fields, DataOptions(**options))
    (batch,) = data.batches(Sampler(10_000))
    return batch.arrays, data.options


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def save_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(VOCABULARY)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder / "tokenizer.json")
