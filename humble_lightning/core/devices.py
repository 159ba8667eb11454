"""What differs between devices."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def has_float64(device: torch.device) -> bool:
    """Apple's GPUs have none."""
    try:
        torch.zeros((), dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether it computes in that type, and does not only emulate it."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and any(torch.cpu.get_capabilities().get(name) for name in ("amx_bf16", "avx512_bf16"))


def in_float64(values: Tensor) -> Tensor:
    """In double precision: on their own device if it has that, else on the CPU."""
    return values.double() if has_float64(values.device) else values.cpu().double()


def sent(values: Tensor, device: torch.device) -> Tensor:
    """Only CUDA may copy without waiting. Apple's GPUs could read a temporary after it has been freed."""
    return values.to(device, non_blocking=device.type == "cuda")


@contextmanager
def visiting(tensors: dict[str, Tensor], device: torch.device) -> Iterator[dict[str, Tensor]]:
    """Copies on ``device`` that autograd does not keep. The backward pass moves the originals again."""
    copies = {name: tensor.to(device) for name, tensor in tensors.items()}
    originals = {_memory(copies[name]): tensor for name, tensor in tensors.items() if copies[name] is not tensor}
    if not originals:
        yield copies
        return

    def pack(saved: Tensor) -> Any:
        original = originals.get(_memory(saved))
        return saved.detach() if original is None else (original, saved.shape, saved.stride(), saved.storage_offset())

    def unpack(packed: Any) -> Tensor:
        return packed if isinstance(packed, Tensor) else packed[0].to(device).as_strided(*packed[1:])

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield copies


def _memory(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None
