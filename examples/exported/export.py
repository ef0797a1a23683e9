"""Exports a transformers or timm model for Gallop: OUT.pt2 to train, and OUT.eval.pt2 to evaluate.

    python export.py distilbert/distilbert-base-uncased out --task sequence-classification
    python export.py timm/resnet18.a1_in1k out --labels 10

The model takes "labels" and gives the loss first. With --no-loss it gives only its predictions.
"""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

TASKS = {
    "backbone": "AutoModel",
    "causal-lm": "AutoModelForCausalLM",
    "masked-lm": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "sequence-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "image-classification": "AutoModelForImageClassification",
}
# A trace takes a size of 1 for fixed, and two equal sizes for one.
ROWS, LENGTH = 3, 11


def from_timm(name: str, labels: int | None, loss: bool) -> tuple[nn.Module, dict[str, Tensor]]:
    import timm

    model = timm.create_model("hf_hub:" + name, pretrained=True, num_classes=labels)
    inputs = {"pixel_values": torch.randn(ROWS, *model.pretrained_cfg["input_size"])}
    predict = model.forward

    def logits(pixel_values: Tensor) -> dict[str, Tensor]:
        return {"logits": predict(pixel_values)}

    def loss_and_logits(pixel_values: Tensor, labels: Tensor) -> dict[str, Tensor]:
        scores = predict(pixel_values)
        return {"loss": nn.functional.cross_entropy(scores, labels), "logits": scores}

    model.forward = loss_and_logits if loss else logits  # a module around it would rename its keys
    return model, inputs | {"labels": torch.zeros(ROWS, dtype=torch.long)}


def from_transformers(
    name: str, task: str, labels: int | None
) -> tuple[nn.Module, dict[str, Tensor]]:
    import transformers

    config = transformers.AutoConfig.from_pretrained(name)
    config.use_cache = False
    config.num_labels = labels or config.num_labels
    # A mixture of experts would otherwise use an operator that is defined in Python.
    experts = "batched_mm" if any("expert" in key for key in config.to_dict()) else None
    model = getattr(transformers, TASKS[task]).from_pretrained(
        name,
        config=config,
        dtype=torch.float32,
        experts_implementation=experts,
        ignore_mismatched_sizes=labels is not None,
    )
    ids = torch.ones(ROWS, LENGTH, dtype=torch.long)
    inputs = {"input_ids": ids, "attention_mask": ids.clone()}
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        inputs = {"pixel_values": torch.randn(ROWS, config.num_channels, side, side)}
    if task in ("sequence-classification", "image-classification"):
        return model, inputs | {"labels": torch.zeros(ROWS, dtype=torch.long)}
    return model, inputs | {"labels": ids[:, : 7 if task == "seq2seq" else LENGTH].clone()}


@contextlib.contextmanager
def exportable(model: nn.Module) -> Iterator[None]:
    """Works around two things in transformers that a graph cannot hold."""

    # Layer drop branches on torch.rand([]). This keeps every layer.
    def rand(*size: Any, original: Any = torch.rand, **options: Any) -> Any:
        return 1.0 if size == ([],) else original(*size, **options)

    # The experts clamp the router's choices in place, which breaks the backward pass.
    def copy_choices(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(t if t.is_floating_point() else t.clone() for t in inputs)

    with mock.patch("torch.rand", rand), contextlib.ExitStack() as hooks:
        for module in model.modules():
            if type(module).__name__.endswith("Experts"):
                hooks.enter_context(module.register_forward_pre_hook(copy_choices))
        yield


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", help="on the Hugging Face hub, or a transformers folder")
    parser.add_argument("out", help="the files' path, without .pt2")
    parser.add_argument("--task", choices=TASKS, help="the head of a transformers model")
    parser.add_argument("--labels", type=int, help="classes of a new head; 0 for timm's backbone")
    parser.add_argument("--image-size", type=int, help="if not what the model was trained on")
    parser.add_argument("--no-loss", action="store_true", help="leave the loss to Go")
    parser.add_argument("--seed", type=int, default=42, help="of a new head's weights")
    args = parser.parse_args()
    loss = not args.no_loss and args.task != "backbone" and args.labels != 0

    torch.manual_seed(args.seed)
    try:
        if args.name.startswith("timm/"):
            model, inputs = from_timm(args.name, args.labels, loss)
        elif args.task:
            model, inputs = from_transformers(args.name, args.task, args.labels)
        else:
            parser.error("a transformers model needs --task")
    except OSError as error:
        parser.exit(1, f"cannot load {args.name}: check its name, and the network.\n{error}\n")
    if args.image_size and "pixel_values" in inputs:
        shape = (*inputs["pixel_values"].shape[:2], args.image_size, args.image_size)
        inputs["pixel_values"] = torch.randn(shape)
    if not loss:
        del inputs["labels"]
    # The batch size varies, and so does the length of a text.
    shapes = {
        name: dict.fromkeys(range(2 if t.dim() == 2 else 1), torch.export.Dim.DYNAMIC)
        for name, t in inputs.items()
    }
    for suffix, training in ((".pt2", True), (".eval.pt2", False)):
        with exportable(model):
            program = torch.export.export(model.train(training), (), inputs, dynamic_shapes=shapes)
        torch.export.save(program, args.out.removesuffix(".pt2") + suffix)


if __name__ == "__main__":
    main()
