"""Each kind of job as its library saves it, with drawn settings.

A function fills a model's folder, and returns a function that draws the nth record of its data.
"""

import json

import transformers as tf
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from tests.oracle.networks import FRAMES, MEL_BINS, WIDTH, save
from tests.oracle.samples import LETTERS

CLASSES = ["bird", "cat", "dog"]
TAGS = ["B-LOC", "B-PER", "I-PER", "O"]
_PIECES = [*LETTERS, *(f"##{x}" for x in LETTERS), "The", "the", "cat", "##og", ":"]
_BYTES = [*LETTERS[:-1], *"ĠĊÃ©[]"]  # as a byte-level tokenizer spells them

# The generation tags tell Transformers which tokens count.
TEMPLATES = [
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}"
    "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}",
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content + eos_token }}{% endgeneration %}{% else %}[{{ m.role | upper }}] "
    "{{ m.content }} [GO]{% endif %}{% endfor %}",
]


def _word_pieces(draw, folder):
    """Returns the settings of the config that go with the tokenizer."""
    specials = {f"{x}_token": f"<{x}>" for x in ("pad", "unk", "cls", "sep", "mask")}
    tokenizer = tf.BertTokenizer(
        draw.ids([*specials.values(), *_PIECES]),
        do_lower_case=draw.flag(),
        strip_accents=draw.flag(),
        padding_side=draw.side(),
        truncation_side=draw.side(),
        **specials,
    )
    tokenizer.save_pretrained(folder)
    return {"pad_token_id": tokenizer.pad_token_id}


def _bytes(draw, folder, pad_id, **settings):
    """A decoder's tokenizer, which may start a text with a token and may pad with its last."""
    specials = draw.shuffled(["<s>", "</s>", "<pad>", "<|start|>", "<|end|>"])
    pad = draw.choice(["<pad>", "</s>"])
    tokens = draw.shuffled([*_BYTES, *(x for x in specials if x != pad)])
    tokens.insert(pad_id, pad)
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens(specials)
    if draw.flag():
        first = [("<s>", tokens.index("<s>"))]
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=first)
    tokenizer = tf.TokenizersBackend(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token=pad,
        padding_side=draw.side(),
        **settings,
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def _bert(draw, folder, labels, head="SequenceClassification", **settings):
    settings |= _word_pieces(draw, folder) | draw.labels(labels)
    save(folder, f"BertFor{head}", {"num_labels": len(labels)}, **settings)


def text(draw, folder):
    _bert(draw, folder, CLASSES)
    return lambda n: {"text": draw.text(), "label": CLASSES[n % 3]}


def old_bert(draw, folder):
    """As many on the hub are: a `vocab.txt`, and no `tokenizer.json`."""
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    ids = draw.ids([*specials, *_PIECES])
    (folder / "vocab.txt").write_text("".join(f"{x}\n" for x in ids), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": draw.flag()}))
    settings = draw.labels(CLASSES) | {"pad_token_id": ids["[PAD]"]}
    save(folder, "BertForSequenceClassification", {"num_labels": 3}, **settings)
    return lambda n: {"text": draw.text(), "label": CLASSES[n % 3]}


def pairs(draw, folder):
    _bert(draw, folder, CLASSES)
    first, second = draw.choice([("premise", "hypothesis"), ("sentence1", "sentence2")])
    return lambda n: {first: draw.text(), second: draw.text(), "label": CLASSES[n % 3]}


def regression(draw, folder):
    settings = _word_pieces(draw, folder) | {"problem_type": "regression"}
    save(folder, "BertForSequenceClassification", {"num_labels": 1}, **settings)
    return lambda n: {"text": draw.text(), "label": round(draw.uniform(0, 5), 2)}


def multi_label(draw, folder):
    _bert(draw, folder, CLASSES, problem_type="multi_label_classification")
    return lambda n: {"text": draw.text(), "labels": draw.sample(CLASSES, (n + 1) % 3)}


def tokens(draw, folder):
    _bert(draw, folder, TAGS, "TokenClassification")
    return lambda n: {"tokens": (x := draw.words()), "ner_tags": draw.choices(TAGS, k=len(x))}


def _roberta_tokenizer(draw, folder, **settings):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *draw.shuffled(_BYTES)]
    tf.RobertaTokenizer(
        {piece: i for i, piece in enumerate(pieces)}, [], **settings
    ).save_pretrained(folder)


def roberta_tokens(draw, folder):
    # Without a space before each, Transformers would run the words together.
    _roberta_tokenizer(draw, folder, add_prefix_space=True, padding_side=draw.side())
    save(folder, "RobertaForTokenClassification", {"num_labels": 4}, **draw.labels(TAGS))
    return lambda n: {"tokens": (x := draw.words()), "ner_tags": draw.choices(TAGS, k=len(x))}


def decoder_classifier(draw, folder):
    traced = {
        "num_labels": 3,
        "pad_token_id": draw.randint(1, 40),
    }  # the graph looks for the last other token
    tokenizer = _bytes(draw, folder, traced["pad_token_id"])
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    save(folder, "LlamaForSequenceClassification", traced, **draw.labels(CLASSES), **ends)
    return lambda n: {"text": draw.text(), "label": CLASSES[n % 3]}


def chats(draw, folder):
    template = draw.choice(TEMPLATES)
    tokenizer = _bytes(draw, folder, draw.randint(1, 40), chat_template=template)
    stops = ["</s>", "<|end|>"] if "<|end|>" in template else ["</s>"]
    ends = {"eos_token_id": tokenizer.convert_tokens_to_ids(stops)}
    save(folder, "LlamaForCausalLM", bos_token_id=tokenizer.bos_token_id, **ends)

    def record(n):
        roles = ["system"] * (n % 2) + ["user", "assistant"] * draw.randint(1, 2)
        return {"messages": [{"role": role, "content": draw.text()} for role in roles]}

    return record


def t5(draw, folder):
    pieces = [*draw.shuffled(["<pad>", "</s>"]), "<unk>", *draw.shuffled([*LETTERS, *"▁:"])]
    tokenizer = tf.T5Tokenizer([(x, -1.0) for x in pieces], extra_ids=0)
    tokenizer.save_pretrained(folder)
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    save(folder, "T5ForConditionalGeneration", decoder_start_token_id=draw.randint(3, 40), **ids)
    return lambda n: {"source": draw.text(), "target": draw.text()}


def bart(draw, folder):
    _roberta_tokenizer(draw, folder, add_prefix_space=draw.flag())
    save(folder, "BartForConditionalGeneration")
    generation = tf.GenerationConfig.from_pretrained(folder)
    generation.forced_bos_token_id = draw.choice([None, 0])
    generation.save_pretrained(folder)
    return lambda n: {"document": draw.text(), "summary": draw.text()}


def nllb(draw, folder):
    languages = draw.shuffled(["deu_Latn", "fra_Latn", "ron_Latn"])
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *draw.shuffled([*LETTERS, "▁"])]
    tf.NllbTokenizer(
        {piece: i for i, piece in enumerate(pieces)},
        extra_special_tokens=["eng_Latn", *sorted(languages)],
        src_lang=languages[0],
        tgt_lang=languages[1],
        legacy_behaviour=draw.flag(),  # the language goes last
    ).save_pretrained(folder)
    save(folder, "M2M100ForConditionalGeneration")
    return lambda n: {"source": draw.text(), "target": draw.text()}


def mbart(family, draw, folder):
    """Its decoder starts with the target's last token, which for "MBart" is the language's."""
    source, target = draw.sample(["de_DE", "fr_XX", "ro_RO"], 2)
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *draw.shuffled([*LETTERS, "▁"])]
    tokenizer = getattr(tf, f"{family}Tokenizer")(
        vocab=[(x, -1.0) for x in pieces], src_lang=source, tgt_lang=target
    )
    tokenizer.save_pretrained(folder)
    save(folder, "MBartForConditionalGeneration")
    return lambda n: {"source": draw.text(), "target": draw.text()}


def whisper(draw, folder):
    languages = list(LANGUAGES)[:6]
    specials = ["startoftranscript", *languages, "translate", "transcribe", "notimestamps"]
    specials = [f"<|{name}|>" for name in specials]
    pieces = [*draw.shuffled(_BYTES), "<|endoftext|>", *specials]
    tokenizer = tf.WhisperTokenizer(
        {piece: i for i, piece in enumerate(pieces)},
        pad_token="<|endoftext|>",
        extra_special_tokens=specials,
        language=draw.choice(languages[1:]),
        task=draw.choice(["translate", "transcribe"]),
    )
    rate = draw.choice([14000, 22000])
    extractor = tf.WhisperFeatureExtractor(
        MEL_BINS, rate, hop_length=rate // FRAMES, chunk_length=1, n_fft=draw.choice([512, 640])
    )
    tf.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    ids = {f"{name}_token_id": tokenizer.eos_token_id for name in ("pad", "bos", "eos")}
    ids["decoder_start_token_id"] = pieces.index(specials[0])
    save(folder, "WhisperForConditionalGeneration", **ids)
    return lambda n: {"audio": draw.recording(), "text": draw.text()}


def _waveforms(draw, *, mask):
    rate = draw.choice([8000, 12000])
    return tf.Wav2Vec2FeatureExtractor(
        1, rate, do_normalize=draw.flag(), return_attention_mask=mask
    )


def sounds(draw, folder):
    _waveforms(draw, mask=True).save_pretrained(folder)
    traced = {"feat_extract_norm": "layer", "num_labels": 3}
    save(folder, "Wav2Vec2ForSequenceClassification", traced, **draw.labels(CLASSES))
    return lambda n: {"audio": draw.recording(), "label": CLASSES[n % 3]}


def ctc(norm, draw, folder):
    upper = draw.flag()
    letters = {x.upper() if upper else x for x in LETTERS}
    ids = draw.ids([*sorted(letters), "|", "[PAD]", "[UNK]"])
    (folder / "vocab.json").write_text(json.dumps(ids))
    tokenizer = tf.Wav2Vec2CTCTokenizer(
        folder / "vocab.json",
        bos_token=None,
        eos_token=None,
        unk_token="[UNK]",
        pad_token="[PAD]",
        do_lower_case=upper,  # which makes transcripts upper case
    )
    extractor = _waveforms(draw, mask=norm == "layer")
    tf.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(folder)
    settings = {"pad_token_id": ids["[PAD]"], "ctc_loss_reduction": "mean"}
    save(folder, "Wav2Vec2ForCTC", {"feat_extract_norm": norm}, **settings)
    return lambda n: {"audio": draw.recording(), "text": draw.text()}


def _pixels(draw):
    resample = draw.choice([0, 1, 2, 3])  # nearest, Lanczos, bilinear, bicubic
    return {"image_mean": draw.channels(), "image_std": draw.channels(), "resample": resample}


def _box(draw, least, most):
    return {"height": draw.randint(least, most), "width": draw.randint(least, most)}


def images(family, draw, folder):
    edge = {"shortest_edge": draw.randint(22, 28)}
    geometry = {
        "ViT": {"size": _box(draw, 16, 28)},
        "DeiT": {"size": _box(draw, 22, 28), "crop_size": _box(draw, 16, 21)},
        "CLIP": {"size": edge, "crop_size": _box(draw, 16, 21)},
        "ConvNext": {"size": edge, "crop_pct": draw.choice([0.7, 0.8, 0.95])},
    }[family]
    getattr(tf, f"{family}ImageProcessorPil")(**geometry, **_pixels(draw)).save_pretrained(folder)
    save(folder, "ConvNextForImageClassification", {"num_labels": 3}, **draw.labels(CLASSES))
    return lambda n: {"image": draw.image(), "label": CLASSES[n % 3]}


def old_vit(draw, folder):
    """As the hub's is: its size is a number, and only the model's type names its processor."""
    config = {"do_normalize": True, "do_resize": True, "size": 24}
    config |= {"image_mean": draw.channels(), "image_std": draw.channels()}
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    save(folder, "ViTForImageClassification", {"num_labels": 3}, **draw.labels(CLASSES))
    return lambda n: {"image": draw.image(), "label": CLASSES[n % 3]}


def segmentation(draw, folder):
    reduces = draw.flag()  # 0 is then no class
    tf.SegformerImageProcessorPil(
        size=_box(draw, 16, 28), do_reduce_labels=reduces, **_pixels(draw)
    ).save_pretrained(folder)
    save(folder, "SegformerForSemanticSegmentation", {"num_labels": 3}, **draw.labels(CLASSES))
    levels = [0, 1, 2, 3 if reduces else 255]
    return lambda n: {"image": draw.image(size := draw.size()), "mask": draw.image(size, levels)}


def embeddings(keys, draw, folder, *after, **pooling):
    """`after` and `pooling` are for the modules that follow the network."""
    save(folder, "BertModel", **_word_pieces(draw, folder))
    modes = [mode for mode in Pooling.POOLING_MODES if mode != "mean"]
    pooling.setdefault("pooling_mode", draw.choice(modes))
    modules = [Transformer(str(folder)), Pooling(WIDTH, **pooling), *after]
    modules += [Normalize()] * draw.flag()
    default = draw.choice([None, "topic"])
    prompts = {x: f"{draw.text()}: " for x in ([default] if default else ["query", "document"])}
    model = SentenceTransformer(
        modules=modules, prompts=prompts, default_prompt_name=default, device="cpu"
    )
    model.save(str(folder), create_model_card=False)
    return lambda n: {key: draw.random() if key == "score" else draw.text() for key in keys}


def reranker(draw, folder):
    save(folder, "BertForSequenceClassification", {"num_labels": 1}, **_word_pieces(draw, folder))
    prompts, default = {"task": f"{draw.text()}: "}, draw.choice([None, "task"])
    model = CrossEncoder(str(folder), prompts=prompts, default_prompt_name=default, device="cpu")
    model.save(str(folder), create_model_card=False)
    return lambda n: {"query": draw.text(), "passage": draw.text(), "label": n % 2}
