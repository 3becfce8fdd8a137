"""Small files of examples, and ways to read them."""

import csv
import io
import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import intervene as iv

HEADER = ["base", "source", "label"]
ROWS = [
    ["Zoë paid €5, then left", 'He said "no"; twice', " Mary"],
    ["two\nlines", "NA", "007"],
    ["TRUE", "=1+1", "1.50"],
    ["null", "a\ttab", "NaN"],
]
OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def sheet(rows=(HEADER, *ROWS), **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **options}).writerows(rows)
    return text.getvalue()


def lines(objects=OBJECTS):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in objects)


def read(tmp_path, content, name="pairs.csv", **options):
    (file := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return iv.read_examples(file, **options)


def plain(examples):
    return [[e.base, *e.sources.values(), e.label] for e in examples]


def model_that_says(token):
    """It gives `token` after anything. Ġ is a space."""
    vocab = {token: at for at, token in enumerate(["a", ":", "Ġ", "b", "Ġb"])}
    core = Tokenizer(models.BPE(vocab, [("Ġ", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    config = transformers.GPT2Config(vocab_size=5, n_embd=8, n_layer=1, n_head=1)
    net = transformers.GPT2LMHeadModel(config)
    net.lm_head = torch.nn.Linear(8, 5)
    net.lm_head.bias.data[vocab[token]] = 50
    return iv.IntervenableModel(
        net, tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    )
