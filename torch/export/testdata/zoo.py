"""Tiny random instances of real architectures, exported, beside what eager PyTorch makes of them.

    zoo.py FOLDER NAME...

For each name it writes NAME.pt2, and NAME.safetensors with inputs of other shapes than were
exported, and their loss and gradients. A name that ends in -core is decomposed to core ATen.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers as T
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim

sys.dont_write_bytecode = True
sys.path.append(str(Path(__file__).parents[3] / "examples/exported"))
from export import exportable  # noqa: E402

if not hasattr(torch.jit, "script"):  # gone from PyTorch 2.16, but still DeBERTa's decorator
    torch.jit.script = lambda function: function

WORDS = 97
SMALL = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
TEXT = dict(vocab_size=WORDS, pad_token_id=0, bos_token_id=1, eos_token_id=2, use_cache=False)
DECODER = SMALL | TEXT | dict(num_key_value_heads=2)
SEQ2SEQ = TEXT | dict(d_model=32, decoder_start_token_id=1, encoder_layers=1, decoder_layers=1)
for side in ("encoder", "decoder"):
    SEQ2SEQ |= {side + "_attention_heads": 4, side + "_ffn_dim": 48}
PATCHES = dict(image_size=32, patch_size=8)


def text(rows, length):
    ids, mask = torch.randint(3, WORDS, (rows, length)), torch.ones(rows, length, dtype=torch.long)
    mask[0, -2:] = 0
    return dict(input_ids=ids, attention_mask=mask, labels=ids.clone())


def classes(rows):
    return torch.randint(2, (rows,))


def labelled_text(rows, length):
    return text(rows, length) | dict(labels=classes(rows))


def translation(rows, length):
    return text(rows, length) | dict(labels=torch.randint(3, WORDS, (rows, length - 2)))


def images(rows, _):
    return dict(pixel_values=torch.randn(rows, 3, 32, 32), labels=classes(rows))


def any_images(rows, length):
    return dict(pixel_values=torch.randn(rows, 3, 8 * length, 8 * length), labels=classes(rows))


def spectrograms(rows, length):
    return dict(input_features=torch.randn(rows, 8, 20), labels=text(rows, length)["labels"])


def waves(rows, length):
    return dict(input_values=torch.randn(rows, 40 * length), labels=classes(rows))


def captions(rows, length):
    ids = text(rows, length)["input_ids"]
    ids[:, -1] = 2
    return dict(input_ids=ids, pixel_values=torch.randn(rows, 3, 32, 32))


def sequences(rows, _):
    return dict(x=torch.randn(rows, 6, 8), y=torch.randn(rows, 6, 2))


def noisy_images(rows, _):
    x, noise = torch.randn(2, rows, 3, 16, 16).unbind()
    return dict(x=x.clone(), time=torch.randint(1000, (rows,)), noise=noise.clone())


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(8, 12, 2, batch_first=True, dropout=0.2, **options)
        self.head = nn.Linear(24 if options.get("bidirectional") else 12, 2)

    def forward(self, x, y):
        return F.mse_loss(self.head(self.rnn(x)[0]), y)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.head = nn.Transformer(8, 2, 1, 1, 16, batch_first=True), nn.Linear(8, 2)

    def forward(self, x, y):
        return F.mse_loss(self.head(self.net(x, x.flip(1))), y)


class Denoiser(nn.Module):
    def __init__(self):
        from diffusers import UNet2DModel

        super().__init__()
        self.unet = UNet2DModel(
            block_out_channels=(8, 16),
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
            layers_per_block=1,
            norm_num_groups=4,
            dropout=0.1,
        )

    def forward(self, x, time, noise):
        return F.mse_loss(self.unet(x, time).sample, noise)


class Timm(nn.Module):
    def __init__(self, name):
        import timm

        super().__init__()
        self.net = timm.create_model(name, num_classes=2, drop_path_rate=0.2)

    def forward(self, pixel_values, labels):
        return F.cross_entropy(self.net(pixel_values), labels)


class Clip(nn.Module):
    """Its own loss calls len(), which would fix the batch size."""

    def __init__(self):
        super().__init__()
        self.clip = T.CLIPModel(
            T.CLIPConfig(text_config=SMALL | TEXT, vision_config=SMALL | PATCHES, projection_dim=8)
        )

    def forward(self, input_ids, pixel_values):
        scores = self.clip(input_ids, pixel_values).logits_per_text
        return F.cross_entropy(scores, torch.arange(scores.size(0)))


def hub(name, inputs, **config):
    """A class of transformers, which is imported only if it is asked for."""
    return lambda: getattr(T, name)(getattr(T, name).config_class(**config)), inputs


ZOO = {
    "llama": hub("LlamaForCausalLM", text, **DECODER, tie_word_embeddings=True),
    "mistral": hub("MistralForCausalLM", text, **DECODER, sliding_window=4),
    "qwen2": hub("Qwen2ForCausalLM", text, **DECODER),
    "qwen3": hub("Qwen3ForCausalLM", text, **DECODER, head_dim=8),
    "gemma2": hub("Gemma2ForCausalLM", text, **DECODER, head_dim=8),
    "phi3": hub("Phi3ForCausalLM", text, **DECODER),
    "gpt2": hub("GPT2LMHeadModel", text, **TEXT, n_embd=32, n_layer=2, n_head=4),
    "gpt-neox": hub("GPTNeoXForCausalLM", text, **SMALL, **TEXT),
    "bloom": hub("BloomForCausalLM", text, **TEXT, hidden_size=32, n_layer=2, n_head=4),
    "mixtral": hub("MixtralForCausalLM", text, **DECODER, experts_implementation="batched_mm"),
    "bert": hub("BertForSequenceClassification", labelled_text, **SMALL, **TEXT),
    "roberta": hub("RobertaForMaskedLM", text, **SMALL, **TEXT),
    "albert": hub("AlbertForMaskedLM", text, **SMALL, **TEXT, embedding_size=16),
    "deberta": hub("DebertaV2ForMaskedLM", text, **SMALL, **TEXT),
    "t5": hub("T5ForConditionalGeneration", translation, **SEQ2SEQ, d_kv=8, d_ff=48, num_layers=1),
    "bart": hub("BartForConditionalGeneration", translation, **SEQ2SEQ),
    "resnet": hub(
        "ResNetForImageClassification",
        any_images,
        embedding_size=8,
        hidden_sizes=[8, 16],
        depths=[1, 1],
    ),
    "convnext": hub(
        "ConvNextForImageClassification",
        images,
        num_stages=2,
        hidden_sizes=[8, 16],
        depths=[1, 1],
        drop_path_rate=0.3,
    ),
    "efficientnet": (lambda: Timm("test_efficientnet"), any_images),
    "vit": hub("ViTForImageClassification", images, **SMALL, **PATCHES),
    "swin": hub(
        "SwinForImageClassification",
        images,
        image_size=32,
        embed_dim=8,
        depths=[2, 1],
        num_heads=[2, 2],
        window_size=4,
    ),
    "clip": (Clip, captions),
    "whisper": hub(
        "WhisperForConditionalGeneration",
        spectrograms,
        **SEQ2SEQ,
        num_mel_bins=8,
        max_source_positions=10,
    ),
    "wav2vec2": hub(
        "Wav2Vec2ForSequenceClassification",
        waves,
        **SMALL,
        conv_dim=[8, 8],
        conv_stride=[4, 2],
        conv_kernel=[8, 3],
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        apply_spec_augment=False,
    ),
    "unet": (Denoiser, noisy_images),
    "lstm": (lambda: Recurrent(nn.LSTM, bidirectional=True), sequences),
    "gru": (lambda: Recurrent(nn.GRU), sequences),
    "transformer": (Transformer, sequences),
}


def write(folder, name):
    build, inputs = ZOO[name.removesuffix("-core")]
    torch.manual_seed(0)
    model = build().train()
    with exportable(model):
        record(folder, name, model, inputs(3, 9), inputs(5, 12))


def record(folder, name, model, example, other):
    shapes = {
        key: {d: Dim.AUTO for d in range(t.dim()) if t.size(d) != other[key].size(d)}
        for key, t in example.items()
    }
    program = torch.export.export(model, (), example, dynamic_shapes=shapes)
    if name.endswith("-core"):
        program = program.run_decompositions()
    torch.export.save(program, folder / f"{name}.pt2")

    torch.manual_seed(7)
    result = model(**other)
    loss = result if torch.is_tensor(result) else result.loss
    loss.backward()
    tensors = {"loss": loss} | {"input." + k: t for k, t in other.items()}
    tensors |= {"grad." + k: p.grad for k, p in model.named_parameters() if p.grad is not None}
    tensors |= {"state." + k: t for k, t in model.state_dict().items()}
    save_file(
        {k: t.detach().contiguous().clone() for k, t in tensors.items()},
        folder / f"{name}.safetensors",
        {"parameters": ",".join(k for k, _ in model.named_parameters()) + ","},
    )


if __name__ == "__main__":
    for name in sys.argv[2:]:
        write(Path(sys.argv[1]), name)
