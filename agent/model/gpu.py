"""The fp16 image encoder on the CUDA or TensorRT provider."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

from agent.config.model import Device
from agent.media.frames import Pixels
from agent.model import cuda
from agent.model.bundle import FP16_IMAGE_GRAPH, Bundle
from agent.model.cuda import GpuUnavailableError
from agent.model.provisioning import ensure_graphs
from agent.model.sessions import Provider, create_session
from agent.utils.arrays import FloatArray

log = logging.getLogger(__name__)

PROVIDERS = {"tensorrt": "TensorrtExecutionProvider", "cuda": "CUDAExecutionProvider"}
CUDA_PROVIDERS: Sequence[Provider] = ((PROVIDERS["cuda"], {}),)
"""For the graphs other than the image encoder, whose shapes vary."""
BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64)
_TENSORRT_OPTIMAL_BATCH_SIZE = 8
_WARMUP_RUNS = 3


class _Binding(NamedTuple):
    input: Any
    output: Any
    io_binding: Any
    run_options: Any


class IoBoundEncoder:
    """Runs batches of a few fixed sizes through preallocated device buffers, as CUDA graphs require."""

    def __init__(self, session: Any, image_size: int, visual_dim: int, device: str = "cuda") -> None:
        self._session = session
        self._staging_buffer = np.zeros((BATCH_SIZES[-1], image_size, image_size, 3), np.uint8)
        self._bindings: dict[int, _Binding] = {}
        allocate = onnxruntime.OrtValue.ortvalue_from_shape_and_type
        for batch_size in BATCH_SIZES:
            binding = _Binding(
                allocate([batch_size, image_size, image_size, 3], np.uint8, device, 0),
                allocate([batch_size, 2, visual_dim], np.float32, device, 0),
                session.io_binding(),
                onnxruntime.RunOptions(),
            )
            binding.io_binding.bind_ortvalue_input("pixels", binding.input)
            binding.io_binding.bind_ortvalue_output("views", binding.output)
            binding.run_options.add_run_config_entry("gpu_graph_id", str(batch_size))
            self._bindings[batch_size] = binding

    def __call__(self, images: Sequence[Pixels]) -> FloatArray:
        """Encode N images of shape `(size, size, 3)` into `(N, 2, visual_dim)` unnormalized embeddings."""
        step = BATCH_SIZES[-1]
        return np.concatenate([self._run_batch(images[start : start + step]) for start in range(0, len(images), step)])

    def _run_batch(self, images: Sequence[Pixels]) -> FloatArray:
        batch_size = next(size for size in BATCH_SIZES if size >= len(images))
        binding = self._bindings[batch_size]
        # The padding holds earlier images, whose results are discarded.
        np.stack(images, out=self._staging_buffer[: len(images)])
        binding.input.update_inplace(self._staging_buffer[:batch_size])
        self._session.run_with_iobinding(binding.io_binding, binding.run_options)
        return np.array(binding.output.numpy()[: len(images)], np.float32)


def load_gpu_encoder(bundle: Bundle, device: Device, cache_dir: Path) -> tuple[IoBoundEncoder, str] | None:
    """Return the encoder and its provider's name.

    With `device="auto"`, returns None if no provider works. Otherwise a failure raises GpuUnavailableError.
    """
    gpu_identity = cuda.get_gpu_identity()
    if device == "auto" and not gpu_identity:
        return None
    for name in PROVIDERS if device == "auto" else [device]:
        try:
            return _create_encoder(bundle, name, gpu_identity, cache_dir), PROVIDERS[name]
        except Exception as error:  # ONNX Runtime's exceptions share no other base class.
            cause = " ".join(str(error).split())
            if device != "auto":
                raise GpuUnavailableError(f"{name} is not working. {cause} To do without, use --device cpu.") from None
            log.log(logging.WARNING if name == "cuda" else logging.INFO, "Not using %s. %s", name, cause)
    return None


def get_engine_directory(bundle: Bundle, gpu_identity: str, cache_dir: Path) -> Path:
    """Return the TensorRT cache directory. An engine is valid only for one graph, profile, runtime and GPU."""
    files = sorted(bundle.manifest.files.items())
    checksums = [record.sha256 for name, record in files if name.startswith(FP16_IMAGE_GRAPH)]
    key = repr((checksums, BATCH_SIZES, onnxruntime.__version__, gpu_identity))
    return cache_dir / "tensorrt" / hashlib.sha256(key.encode()).hexdigest()[:16]


def _create_encoder(bundle: Bundle, device: str, gpu_identity: str, cache_dir: Path) -> IoBoundEncoder:
    provider = PROVIDERS[device]
    if provider not in onnxruntime.get_available_providers():
        raise GpuUnavailableError(f"This build of ONNX Runtime has no {provider}. Install onnxruntime-gpu.")
    cuda.initialize_driver()
    cuda.load_cuda_libraries()
    if device == "tensorrt":
        cuda.load_tensorrt_libraries()

    bundle = ensure_graphs(bundle, FP16_IMAGE_GRAPH)
    image_size = bundle.manifest.image_size
    providers: list[Provider] = [(PROVIDERS["cuda"], {"enable_cuda_graph": device == "cuda"})]
    if device == "tensorrt":
        engine_directory = get_engine_directory(bundle, gpu_identity, cache_dir)
        engine_directory.mkdir(parents=True, exist_ok=True)
        providers.insert(0, (provider, _build_tensorrt_options(image_size, engine_directory)))
    session = create_session(bundle.directory / FP16_IMAGE_GRAPH, 1, providers)
    if session.get_providers()[0] != provider:
        raise GpuUnavailableError(f"ONNX Runtime {onnxruntime.__version__} could not start {provider}.")

    encoder = IoBoundEncoder(session, image_size, bundle.manifest.visual_dim)
    gray_image = np.full((image_size, image_size, 3), 128, np.uint8)
    # These runs build the engine and capture the CUDA graphs. The others reuse the memory of the largest.
    for batch_size in BATCH_SIZES[::-1] * _WARMUP_RUNS:
        if not np.isfinite(encoder([gray_image] * batch_size)).all():
            raise GpuUnavailableError(f"{provider} returns NaN or infinite embeddings.")
    return encoder


def _build_tensorrt_options(image_size: int, engine_directory: Path) -> dict[str, Any]:
    profile = {"min": BATCH_SIZES[0], "opt": _TENSORRT_OPTIMAL_BATCH_SIZE, "max": BATCH_SIZES[-1]}
    shapes = {
        f"trt_profile_{bound}_shapes": f"pixels:{batch_size}x{image_size}x{image_size}x3"
        for bound, batch_size in profile.items()
    }
    return shapes | {
        "trt_fp16_enable": True,
        "trt_layer_norm_fp32_fallback": True,  # The squares of SigLIP's outlier activations overflow fp16.
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": str(engine_directory),
    }
