"""A small tokenizer of each kind."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import intervene as iv
from tests.support import zoo

WORDS = "the a cat dog sat ran on mat".split()
LETTERS = sorted(set("".join(WORDS)))
KINDS = ["sentencepiece", "wordpiece", "byte_level"]
BOS, EOS = 2, 3


def tokenizer(kind, template="<s> $A"):
    pieces = ["<unk>", "<pad>", "<s>", "</s>"]
    if kind == "sentencepiece":
        pieces += ["▁", *(f"▁{word}" for word in WORDS)]
        core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Metaspace(prepend_scheme="first")
    elif kind == "wordpiece":
        vocab = {piece: at for at, piece in enumerate([*pieces, *WORDS])}
        core = Tokenizer(models.WordPiece(vocab, unk_token="<unk>"))
        core.pre_tokenizer, core.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    else:
        pieces = dict.fromkeys([*pieces, "Ġ", *LETTERS, "the", *(f"Ġ{word}" for word in WORDS)])
        vocab = {piece: at for at, piece in enumerate(pieces)}
        core = Tokenizer(models.BPE(vocab, [], ignore_merges=True))
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
    marks = [("<s>", BOS), ("</s>", EOS)]
    core.post_processor = processors.TemplateProcessing(single=template, special_tokens=marks)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )


def wrap(kind="wordpiece", template="<s> $A", family="llama", **options):
    return iv.IntervenableModel(zoo.build(family, **options), tokenizer=tokenizer(kind, template))
