"""Answers the requests of package oracle, one JSON value a line."""

import base64
import json
import os
import sys
import textwrap
import traceback
from typing import Any

import torch


def decode(value: dict[str, Any]) -> Any:
    if "$float" in value:
        return float(value["$float"])
    if "$dtype" in value:
        return getattr(torch, value["$dtype"])
    if "$bytes" in value:
        return base64.b64decode(value["$bytes"] or "")
    if "$tensor" in value:
        tensor = torch.empty(value["shape"], dtype=getattr(torch, value["$tensor"]))
        if data := bytearray(base64.b64decode(value["data"])):
            tensor.view(-1).view(torch.uint8).copy_(torch.frombuffer(data, dtype=torch.uint8))
        return tensor.requires_grad_(value["requires_grad"])
    return value


def encode(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        source = value.detach() if value.layout == torch.strided else value.detach().to_dense()
        dense = torch.empty(value.shape, dtype=value.dtype).copy_(source)
        data = dense.view(-1).view(torch.uint8).numpy().tobytes() if dense.numel() else b""
        return {"$tensor": encode(value.dtype), "shape": list(value.shape), "data": data}
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return list(value)


def answer(request: dict[str, Any], sessions: dict[int, dict[str, Any]]) -> Any:
    fresh = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional}
    names = sessions.setdefault(request["session"], fresh)
    if request.get("close"):
        del sessions[request["session"]]
    elif "expression" in request:
        return eval(request["expression"], names)
    else:
        torch.set_num_threads(request["threads"])
        names.update(request.get("vars") or {})
        exec(textwrap.dedent(request.get("script", "")), names)
    return None


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what scripts print must not mix with the replies
    sessions: dict[int, dict[str, Any]] = {}
    for line in sys.stdin:
        try:
            value = answer(json.loads(line, object_hook=decode), sessions)
            reply = json.dumps({"value": value}, default=encode, allow_nan=False)
        except Exception:
            reply = json.dumps({"error": traceback.format_exc()})
        print(reply, file=replies, flush=True)
    os._exit(0)  # go test waits for our standard error to close


main()
