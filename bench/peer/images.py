"""Loads and augments images with torchvision. As a program, it writes the files for both sides."""

import sys
import time
from pathlib import Path

import torch
from PIL import Image
from sides import Job, Side, Work
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

COUNT, HEIGHT, WIDTH = 64, 375, 500  # the commonest size in ImageNet


def photograph() -> Image.Image:
    """Makes noise with a photograph's spectrum, which compresses about as one does."""
    frequency = torch.hypot(torch.fft.fftfreq(HEIGHT)[:, None], torch.fft.rfftfreq(WIDTH))
    spectrum = torch.fft.rfft2(torch.randn(4, HEIGHT, WIDTH)) / (frequency + 0.004) ** 1.4
    fields = torch.fft.irfft2(spectrum, (HEIGHT, WIDTH))
    fields /= fields.std()
    pixels = (120 + 50 * fields[0] + 15 * fields[1:]).clamp(0, 255).byte()
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())


def images(side: Side, job: Job) -> Work:
    """Times both of torchvision's ways to decode, and answers with the cheaper."""
    root = Path(job["path"], job["format"])
    finish = [
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    augment = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *finish])
    folders = (
        ImageFolder(root, augment),
        ImageFolder(root, augment, loader=lambda path: decode_image(path, ImageReadMode.RGB)),
    )
    middle = v2.Compose([v2.Resize(256), v2.CenterCrop(224), *finish])
    checksum = ImageFolder(root, middle)[0][0].abs().mean().item()

    def load(folder: ImageFolder, epochs: int) -> float:
        batches = DataLoader(folder, job["batch"], shuffle=True)
        start = time.process_time()
        count = sum(len(labels) for _ in range(epochs) for _, labels in batches)
        return (time.process_time() - start) / count

    return lambda epochs: {"seconds": min(load(f, epochs) for f in folders), "loss": checksum}


def main() -> None:
    torch.manual_seed(0)
    for index in range(COUNT):
        image = photograph()
        for kind in ("jpeg", "png"):
            folder = Path(sys.argv[1], kind, str(index % 2))
            folder.mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{index}.{kind}", quality=90)


if __name__ == "__main__":
    main()
