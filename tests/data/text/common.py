"""Chat templates in the styles of well-known models, and a small tokenizer for them."""

import json
from dataclasses import replace

import numpy as np
import pytest

from ortgrad.data import DataOptions, Field, Sampler, open_data

tokenizers = pytest.importorskip("tokenizers")

IDS = Field("input_ids", np.int64, ("batch", "length"))
MASK = replace(IDS, name="attention_mask")
POSITIONS = replace(IDS, name="position_ids")
LABELS = replace(IDS, name="target", target=True, ignore_index=-100)

# Between « and » is what the loss should cover. ortgrad gets the templates without the marks, and
# transformers gets them as generation tags.
TEMPLATES = {
    "llama": """{{ bos_token }}{% for m in messages %}
{{- '<|head|>' + m.role + '<|/head|>\\n\\n' }}
{%- if m.tool_calls %}«{{ m.tool_calls[0].function | tojson }}<|eom|>»
{%- elif m.role == 'assistant' %}«{{ m.content | trim }}<|eot|>»
{%- else %}{{ m.content | trim }}<|eot|>{% endif %}
{%- endfor %}{% if add_generation_prompt %}{{ '<|head|>assistant<|/head|>\\n\\n' }}{% endif %}""",
    # Only the last turn keeps its reasoning.
    "qwen": """{% if tools %}<|start|>system {{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}{{ '<|start|>' + m.role + '\\n' }}
{%- if m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}
{%- if loop.last and parts | length == 1 %}{{ '<think></think>' }}{% endif %}
«{{ m.content if loop.last else parts[-1] }}
{%- for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|end|>»
{%- else %}{{ m.content }}<|end|>{% endif %}{{ '\\n' }}
{%- endfor %}{% if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}""",
    # The assistant is "model", and the system's text goes into the first turn.
    "gemma": """{{ bos_token }}{% set system = messages[0].role == 'system' %}
{%- for m in messages[1 if system else 0:] %}
{%- if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate') }}
{%- elif m.role == 'user' %}{{ '<|start|>user\\n' }}
{{- messages[0].content + '\\n\\n' if system and loop.first }}{{ m.content | trim }}<|eot|>
{%- else %}{{ '<|start|>model\\n' }}«{{ m.content | trim }}<|eot|>»{% endif %}{{ '\\n' }}
{%- endfor %}{% if add_generation_prompt %}{{ '<|start|>model\\n' }}{% endif %}""",
    # The system's text goes into the last question, so no shorter chat is a prefix.
    "mistral": """{{ bos_token }}{% for m in messages %}
{%- if m.role == 'user' %}[INST] {% if loop.revindex <= 2 and messages[0].role == 'system' %}
{{- messages[0].content + '\\n\\n' }}{% endif %}{{ m.content }} [/INST]
{%- elif m.role == 'assistant' %} «{{ m.content | trim }} {{ eos_token }}»{% endif %}
{%- endfor %}""",
}
SPECIAL = "<s> </s> <|head|> <|/head|> <|eot|> <|eom|> <|start|> <|end|>".split()


def unmarked(template):
    return template.replace("«", "{{ '' }}").replace("»", "{{ '' }}")


def tagged(template):
    return template.replace("«", "{% generation %}").replace("»", "{% endgeneration %}{{ '' }}")


def save_folder(folder, style="gemma"):
    """A byte-level tokenizer that adds <s>, with one of the templates."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(["user assistant system model Yes it is a cat\n\n"], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", None, [("<s>", 0)]
    )
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(unmarked(TEMPLATES[style]))
    return folder


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def save_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def opened(source, fields=(IDS, MASK, LABELS), **options):
    return open_data(source, fields, DataOptions(causal_lm=True, **options))


def whole(source, fields=(IDS, MASK, LABELS), **options):
    (batch,) = opened(source, fields, **options).batches(Sampler(10_000))
    return {name: array.tolist() for name, array in batch.arrays.items()}
