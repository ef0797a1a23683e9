"""fine_tune.py NAME OUT writes to OUT.safetensors some batches, and eager PyTorch's loss on each.

It trains on all but the last, which it evaluates. The model is the one that export.py exports.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

sys.path.append(str(Path(__file__).parents[1] / "exported"))
import export  # noqa: E402

STEPS, ROWS, CLASSES = 8, 4, 10

name, out = sys.argv[1:]
torch.manual_seed(42)
if name.startswith("timm/"):
    model, _ = export.from_timm(name, CLASSES, True)
    batches = {"pixel_values": torch.randn(STEPS + 1, ROWS, 3, 224, 224)}
else:
    model, _ = export.from_transformers(name, "sequence-classification", CLASSES)
    ids = torch.randint(1000, 20000, (STEPS + 1, ROWS, 24))
    batches = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    batches["attention_mask"][:, 0, 15:] = 0
batches["labels"] = torch.randint(CLASSES, (STEPS + 1, ROWS))

optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
torch.manual_seed(1)
losses = []
for step in range(STEPS + 1):
    loss = model.train(step < STEPS)(**{key: t[step] for key, t in batches.items()})["loss"]
    losses.append(loss.detach())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
save_file(batches | {"losses": torch.stack(losses)}, out + ".safetensors")
