"""A second device, ``sim``, made of CPU memory and held to a GPU's rules. Needs g++; builds once, in about 15 s of CPU.

    from tests.devices import simulated     # before anything runs
    L.Trainer(accelerator="sim", devices=1)  # or devices=[1]; DeepEnsemble's workers get it too
    with simulated.like_mps(): ...          # float64 on the device raises, as on a Mac
    with simulated.syncs() as waits: ...    # a Counter of the lines that make the host wait for the device
    simulated.peak_bytes()                  # the most device memory since the last call

It is a real PrivateUse1 backend whose operators run the CPU's kernels in place, so autograd, vmap, functional_call,
torch.save and Lightning's moves all take their own paths. Like CUDA it refuses: operands on two devices (but for CPU
scalars and CPU indices), ``.numpy()``, a CPU generator, use in a fork of a process that has used it, and the backward
pass of an LSTM, GRU or RNN that ran in evaluation mode while cuDNN is enabled. It has its own random state.

It knows nothing of autocast, DDP, NCCL, streams, pinned memory, TF32, speed, or of kernels that a real device lacks.
"""

import collections
import contextlib
import ctypes
import hashlib
import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import torch
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector

SOURCE = Path(__file__).with_suffix(".cpp").read_text()


def _build():
    key = hashlib.sha256((SOURCE + torch.__version__).encode()).hexdigest()[:16]
    library = Path(tempfile.gettempdir(), f"simulated_device_{key}.so")
    if not library.exists():
        root = Path(torch.__file__).parent
        scratch = library.with_suffix(f".{os.getpid()}")
        flags = f"-x c++ - -std=c++20 -shared -fPIC -w -I{root}/include -L{root}/lib -lc10 -ltorch_cpu -o {scratch}"
        subprocess.run(["g++", *flags.split()], input=SOURCE.encode(), check=True)
        scratch.replace(library)
    return ctypes.CDLL(str(library))


def _get_rng_state(device=None):
    state = torch.get_rng_state()
    _library.random_state(ctypes.c_void_p(state.data_ptr()), ctypes.c_int64(len(state)), 0)
    return state


def _set_rng_state(state, device=None):
    _library.random_state(ctypes.c_void_p(state.data_ptr()), ctypes.c_int64(len(state)), 1)


torch.utils.rename_privateuse1_backend("sim")
_library = _build()
_library.take_peak.restype = ctypes.c_int64
peak_bytes = _library.take_peak
_module = types.ModuleType("torch.sim")
vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 2,
    current_device=lambda: 0,
    device=lambda device: contextlib.nullcontext(),
    _is_in_bad_fork=lambda: False,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    get_rng_state=_get_rng_state,
    set_rng_state=_set_rng_state,
    manual_seed_all=lambda seed: _set_rng_state(torch.Generator().manual_seed(seed).get_state()),
)
torch._register_device_module("sim", _module)


def _recurrent(function):
    """Runs on the CPU, with cuDNN's rule: only a pass made in training mode can be differentiated."""

    def refuse(gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    def call(inputs, state, weights, bias, layers, dropout, train, *rest):
        if len(devices := {t.device for t in (inputs, *weights)}) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices}")
        state = [t.cpu() for t in state] if isinstance(state, list) else state.cpu()
        outputs = function(inputs.cpu(), state, [t.cpu() for t in weights], bias, layers, dropout, train, *rest)
        for output in outputs:
            if output.requires_grad and not train and torch.backends.cudnn.enabled:
                output.register_hook(refuse)
        return tuple(output.to(inputs.device) for output in outputs)

    return call


_operators = torch.library.Library("aten", "IMPL")
for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    for _key in ("AutogradPrivateUse1", "PrivateUse1"):
        _operators.impl(f"{_name}.input", _recurrent(getattr(torch, _name)), _key)


@contextlib.contextmanager
def like_mps():
    flag = ctypes.c_int.in_dll(_library, "no_float64")
    flag.value = 1
    try:
        yield
    finally:
        flag.value = 0


@contextlib.contextmanager
def syncs(package="humble_lightning"):
    """Counts each wait under the innermost line of ``package`` that led to it."""
    waits = collections.Counter()

    @ctypes.CFUNCTYPE(None)
    def note():
        frame = sys._getframe().f_back
        while frame and f"/{package}/" not in frame.f_code.co_filename:
            frame = frame.f_back
        if frame:
            waits[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1

    slot = ctypes.c_void_p.in_dll(_library, "on_sync")
    slot.value = ctypes.cast(note, ctypes.c_void_p).value
    try:
        yield waits
    finally:
        slot.value = None


class SimAccelerator(Accelerator):
    name = staticmethod(lambda: "sim")
    is_available = staticmethod(lambda: True)
    auto_device_count = staticmethod(lambda: 1)
    parse_devices = staticmethod(lambda devices: devices if isinstance(devices, list) else [0])
    get_parallel_devices = staticmethod(lambda devices: [torch.device("sim", index) for index in devices])

    def setup_device(self, device):
        pass

    def teardown(self):
        pass


def _choose_strategy(self, choose=_AcceleratorConnector._choose_strategy):
    return SingleDeviceStrategy(self._parallel_devices[0]) if self._accelerator_flag == "sim" else choose(self)


def _preload(names, preload=multiprocessing.forkserver.set_forkserver_preload):
    preload([__name__, *names])


AcceleratorRegistry.register("sim", SimAccelerator)
_AcceleratorConnector._choose_strategy = _choose_strategy
multiprocessing.forkserver.set_forkserver_preload = _preload
