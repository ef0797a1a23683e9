"""Builds small tokenizers with the structure of model families that the tests cannot download."""

import functools
import json
import random
from pathlib import Path

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    processors,
    trainers,
)
from tokenizers import pre_tokenizers as pre

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN = LLAMA3.replace("{1,3}", "")
LLAMA2_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


@functools.cache
def learn(texts: tuple[str, ...], byte_level: bool) -> tuple[list[str], list[tuple[str, str]]]:
    """Learns merges across the edges of words, so that a wrong split gives other ids."""
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        trainer = trainers.BpeTrainer(
            vocab_size=2500, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
        )
    else:
        texts = tuple(text.replace(" ", "▁").replace("<", "") for text in texts)
        trainer = trainers.BpeTrainer(vocab_size=1500, limit_alphabet=120, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    tokens = list(model["vocab"])
    random.Random(0).shuffle(tokens)  # ids say nothing about the order of merges
    # As in a converted vocabulary, a token has a merge for every way to make it.
    made = dict.fromkeys(left + right for left, right in model["merges"])
    known = set(tokens)
    return tokens, [
        (t[:i], t[i:]) for t in made for i in range(1, len(t)) if t[:i] in known and t[i:] in known
    ]


def numbered(tokens: list[str]) -> dict[str, int]:
    return {token: i for i, token in enumerate(tokens)}


def starting_with(tokenizer: Tokenizer, token: str) -> processors.TemplateProcessing:
    return processors.TemplateProcessing(
        single=f"{token} $A", special_tokens=[(token, tokenizer.token_to_id(token))]
    )


class Families:
    def __init__(self, texts: tuple[str, ...]) -> None:
        self.bytes = learn(texts, byte_level=True)
        self.characters = learn(texts, byte_level=False)

    def byte_level(self, pattern: str, ignore_merges: bool = False) -> Tokenizer:
        tokens, merges = self.bytes
        merges = [
            m for i, m in enumerate(merges) if i % 7
        ]  # leaves tokens that only ignore_merges reaches
        tokenizer = Tokenizer(models.BPE(numbered(tokens), merges, ignore_merges=ignore_merges))
        split = pre.Split(Regex(pattern), "isolated")
        tokenizer.pre_tokenizer = pre.Sequence(
            [split, pre.ByteLevel(add_prefix_space=False, use_regex=False)]
        )
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def llama3(self) -> Tokenizer:
        tokenizer = self.byte_level(LLAMA3, ignore_merges=True)
        tokenizer.add_special_tokens(
            ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
        )
        start = starting_with(tokenizer, "<|begin_of_text|>")
        tokenizer.post_processor = processors.Sequence(
            [processors.ByteLevel(trim_offsets=False), start]
        )
        return tokenizer

    def qwen(self) -> Tokenizer:
        tokenizer = self.byte_level(QWEN)
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
        tokenizer.add_tokens(
            [AddedToken(t, normalized=False) for t in ("<tool_call>", "<think>", "</think>")]
        )
        tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
        return tokenizer

    def llama2(self, fallback: range = range(256), fuse_unk: bool = True) -> Tokenizer:
        tokens, merges = self.characters
        vocab = numbered(["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in fallback), *tokens])
        tokenizer = Tokenizer(
            models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=fuse_unk, byte_fallback=True)
        )
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        steps = [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
        tokenizer.decoder = decoders.Sequence(steps)
        tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
        tokenizer.post_processor = starting_with(tokenizer, "<s>")
        return tokenizer

    def mistral(self, scheme: str = "first", split: bool = False) -> Tokenizer:
        tokenizer = self.llama2()
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=scheme, split=split)
        tokenizer.add_special_tokens(["[INST]", "[/INST]"])
        return tokenizer


def with_odd_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """Adds a token for each combination of settings, and some that overlap or are words."""
    settings = ["lstrip", "rstrip", "single_word", "normalized", "special"]
    odd = [
        AddedToken(f"<T{n}>", **{s: bool(n >> i & 1) for i, s in enumerate(settings)})
        for n in range(32)
    ]
    odd += [
        AddedToken("the", single_word=True),
        AddedToken("Hello world"),
        AddedToken("É", normalized=False),
    ]
    odd += [
        AddedToken("<T1"),
        AddedToken("<T1><T2>", normalized=False),
        AddedToken("e\u0301e"),
        AddedToken("42"),
    ]
    tokenizer.add_tokens(odd)
    return tokenizer


def changed(tokenizer: Tokenizer, **parts: object) -> Tokenizer:
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def save(
    folder: str, tokenizer: Tokenizer, model_type: str = "", old: bool = False, **config: object
) -> None:
    """With old, merges are strings and added tokens are in the config, as in transformers 4."""
    spec = json.loads(tokenizer.to_str())
    if old:
        spec["model"]["merges"] = [" ".join(merge) for merge in spec["model"]["merges"]]
        added = {t["id"]: {k: v for k, v in t.items() if k != "id"} for t in spec["added_tokens"]}
        config = {"added_tokens_decoder": added} | config
    Path(folder, "tokenizer.json").write_text(json.dumps(spec))
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
    if model_type:
        Path(folder, "config.json").write_text(json.dumps({"model_type": model_type}))
