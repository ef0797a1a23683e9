# Makes `files`, an image in each ordinary form by name, and `pillow`, which decodes one.
import io
import itertools
import pathlib
import struct
import subprocess
import sys
import zlib

import numpy as np
import torch
from PIL import Image, ImageOps

rng = np.random.default_rng(0)


def picture(width=67, height=45):
    """Smooth colours, noise and saturated edges, with every level of alpha."""
    coarse = Image.fromarray(rng.integers(0, 256, (5, 7, 3), dtype=np.uint8))
    pixels = np.array(coarse.resize((width, height))) + rng.normal(0, 6, (height, width, 3))
    pixels[9:20, 5:30], pixels[15:31, 21:40] = (255, 0, 0), (0, 0, 255)
    alpha = rng.integers(0, 256, (height, width, 1))
    return Image.fromarray(np.dstack([pixels.clip(0, 255), alpha]).astype(np.uint8))


def save(image, kind, **options):
    out = io.BytesIO()
    image.save(out, kind, **options)
    return out.getvalue()


def cjpeg(image, *options):
    program = pathlib.Path(sys.executable).with_name("cjpeg")
    return subprocess.check_output([program, *options], input=save(image, "ppm"))


def png(pixels, colour, interlaced=False, filters=(0,)):
    """Writes what Pillow cannot: 16-bit colour, interlacing, and chosen filters."""
    height, width, channels = pixels.shape
    passes = [(0, 0, 1, 1)]
    if interlaced:
        passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2)]
        passes += [(0, 1, 2, 2), (1, 0, 2, 1)]
    kinds = itertools.cycle(filters)
    rows = b"".join(
        bytes([next(kinds)]) + row.tobytes()
        for y, x, dy, dx in passes
        for row in pixels[y::dy, x::dx]
    )
    header = struct.pack(">IIBBBBB", width, height, 8 * pixels.itemsize, colour, 0, 0, interlaced)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


def without_tables(jpeg):
    """As a webcam sends its frames."""
    return jpeg[: jpeg.index(b"\xff\xc4")] + jpeg[jpeg.index(b"\xff\xda") :]


def pillow(content):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    if image.mode == "I;16":  # convert would turn nearly all of it white
        image = Image.fromarray((np.array(image) >> 8).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


rgba = picture()
rgb = rgba.convert("RGB")
inks = Image.frombytes("CMYK", rgba.size, rgba.tobytes())
files = {
    "jpeg grey": save(rgb.convert("L"), "jpeg"),
    "jpeg grey progressive": save(rgb.convert("L"), "jpeg", progressive=True),
    "jpeg progressive": save(rgb, "jpeg", progressive=True),
    "jpeg CMYK": save(inks, "jpeg"),
    "jpeg RGB": save(rgb, "jpeg", keep_rgb=True),
    "jpeg restarts": save(rgb, "jpeg", restart_marker_blocks=3),
    "jpeg with a second picture": save(rgb, "mpo", save_all=True, append_images=[rgb]),
    "jpeg without Huffman tables": without_tables(save(rgb, "jpeg")),
    "jpeg with a tail": save(rgb, "jpeg") + b"a phone's video",
    "png palette with alpha": save(rgba.quantize(), "png"),
    "png palette of 2 bits": save(rgb.quantize(4), "png", bits=2),
    "png transparent colour": save(rgb, "png", transparency=(255, 0, 0)),
    "png animated": save(rgb, "png", save_all=True, append_images=[ImageOps.flip(rgb)]),
    "png interlaced": png(np.array(rgb), 2, interlaced=True),
    "webp lossless": save(rgb, "webp", lossless=True),
    "webp lossless with alpha": save(rgba, "webp", lossless=True, exact=True),
    "webp lossy with alpha": save(rgba, "webp"),
}
for mode in "1", "L", "LA", "P", "RGB", "RGBA":
    files[f"png {mode}"] = save((rgba if "A" in mode else rgb).convert(mode), "png")
for colour, channels in (0, 1), (4, 2), (2, 3), (6, 4):
    noise = rng.integers(0, 1 << 16, (20, 9, channels))
    files[f"png 16 bits, {channels} channels"] = png(noise.astype(">u2"), colour)
    few = (noise % 5).astype(np.uint8)  # so that Paeth's predictor meets ties
    files[f"png every filter, {channels} channels"] = png(few, colour, filters=(4, 0, 4, 1, 2, 3))
for size in (67, 45), (64, 48), (1, 1), (3, 20), (20, 2):
    sized = picture(*size).convert("RGB")
    files[f"webp lossy {size}"] = save(sized, "webp")
    for sampling in "1x1", "2x1", "1x2", "2x2", "4x1", "4x2":
        files[f"jpeg {sampling} {size}"] = cjpeg(sized, "-sample", sampling, "-quality", "90")
for orientation in range(10):
    exif = Image.Exif()
    exif[0x10F], exif[0x112] = "a camera", orientation
    exif.endian = "<>"[orientation % 2]
    for kind in "jpeg", "png", "webp":
        files[f"{kind} orientation {orientation}"] = save(rgb, kind, exif=exif.tobytes())
