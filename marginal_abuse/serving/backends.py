"""The runtimes that can run a bundle's encoder. Each is imported only if it is chosen.

A backend is `torch`, or ONNX Runtime on a graph in float32 (`onnx`) or in 8-bit integers (`int8`).
"""

import logging
import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from marginal_abuse.encoding import chosen_threads
from marginal_abuse.encoding.features import Backend
from marginal_abuse.errors import UserError, listed
from marginal_abuse.serving.bundle import CONFIG, ENCODER, GRAPHS, Bundle, Files

if TYPE_CHECKING:
    from marginal_abuse.encoding.encoder import Encoder

logger = logging.getLogger(__name__)

INPUTS = ("input_ids", "attention_mask", "token_type_ids")
BackendName = Literal["auto", "torch", "onnx", "int8"]
ONNX_EXTRA = "pip install 'marginal-abuse[onnx]'"


def choose_backend(bundle: Bundle, name: str, device: str) -> str:
    """Return `torch`, `onnx` or `int8`: the backend in `name`, or for `auto` the fastest at hand.

    Refuse one that cannot run this bundle on this device.
    """
    if name not in (names := get_args(BackendName)):
        raise UserError(f"There is no backend {name!r}. Choose from {listed(names)}.")
    graphs = [backend for backend in ("int8", "onnx") if GRAPHS[backend] in bundle.files.entries]
    cpu_will_do = device in ("cpu", "auto")
    if name == "auto":
        for backend in graphs:
            if not bundle.files.has(GRAPHS[backend]):
                logger.warning(f"Not using {backend!r}: its file is gone from {bundle.path}.")
            elif cpu_will_do:
                if find_spec("onnxruntime"):
                    return backend
                logger.warning(f"Using torch, because onnxruntime is not installed: {ONNX_EXTRA}")
                break
        return "torch"
    if name != "torch":
        if name not in graphs:
            raise UserError(f"{bundle.path} has no {name} model. Export it with --{name}.")
        if not cpu_will_do:
            raise UserError(f"The {name} backend runs on the CPU. Use torch for {device!r}.")
        if not find_spec("onnxruntime"):
            raise UserError(f"The {name} backend needs onnxruntime: {ONNX_EXTRA}")
    return name


def load_backend(bundle: Bundle, name: str, device: str) -> Backend:
    """Return a function that runs the bundle's encoder on the backend called `name`.

    It takes the arrays named in `INPUTS`, each [rows, tokens], and gives features [rows, width].
    For a bundle's `plugin`, it gives every question's class probabilities instead.
    """
    if name != "torch":
        return _load_graph(bundle, GRAPHS[name])
    module = bundle.plugin or load_encoder(bundle)
    try:
        return module.to(device).eval().features
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"Cannot use the device {device!r}: {error}") from error


def self_contained(bundle: Bundle, backend: str) -> Bundle:
    """Return a copy of the bundle to pickle, with the backend's files in memory and no history."""
    names = [CONFIG, ENCODER] if backend == "torch" else [GRAPHS[backend]]
    files = bundle.files
    if not bundle.plugin and f"{names[0]}.data" not in files.entries:  # a huge graph stays put
        files = Files(bundle.path, {name: files.content(name) for name in names})
    return replace(bundle, files=files, int8=None, data_record=None)


def import_onnxruntime() -> Any:
    """Return the module `onnxruntime`, with its usage reports off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _load_graph(bundle: Bundle, name: str) -> Backend:
    """Return a function from token arrays to features, by the ONNX file `name`, on the CPU."""
    if f"{name}.data" in bundle.files.entries:  # the weights of a graph past 1.5 GB
        bundle.files.source(f"{name}.data")  # checks them; the runtime finds them by itself
    graph = bundle.files.source(name)
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = chosen_threads()  # with 0, it would take the host's cores
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle between passes
    try:
        session = runtime.InferenceSession(
            graph,
            options,
            providers=["CPUExecutionProvider"],
            disabled_optimizers=["SkipLayerNormFusion"],  # slower than the two steps that it joins
        )
    except Exception as error:  # its errors share no narrower base
        raise UserError(
            f"onnxruntime {runtime.__version__} cannot load {bundle.path / name}. Upgrade it, or "
            f"use the torch backend. ({error})"
        ) from error
    return lambda inputs: session.run(None, dict(zip(INPUTS, inputs, strict=False)))[0]


def load_encoder(bundle: Bundle) -> "Encoder":
    """Return the bundle's encoder as a torch module."""
    config = bundle.files.content(CONFIG)
    weights = bundle.files.source(ENCODER)
    try:
        import torch
        from safetensors.torch import load, load_file

        from marginal_abuse.encoding.composite import encoder_from_config
    except ImportError as error:
        raise UserError(
            f"The torch backend needs torch and transformers ({error}). A bundle that is exported "
            "with --onnx needs only onnxruntime."
        ) from error

    with torch.random.fork_rng([]):  # initial weights must not move the caller's generator
        encoder = encoder_from_config(config.decode(), bundle.readout)
    tensors = load_file(weights) if isinstance(weights, Path) else load(weights)
    try:
        encoder.model.load_state_dict(tensors)
    except RuntimeError as error:
        raise UserError(
            f"The encoder in {bundle.path} does not fit this release of transformers. {error}"
        ) from error
    return encoder
