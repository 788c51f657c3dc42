import ctypes
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from agent.config.loader import load_settings
from agent.media.frames import Frame
from agent.model import cuda, gpu
from agent.model.bundle import FP16_IMAGE_GRAPH
from agent.model.image_encoder import ImageEncoder
from agent.model.provisioning import ensure_graphs
from agent.model.sessions import create_session
from agent.utils.arrays import l2_normalize
from tests.support.media import load_photograph

requires_gpu_wheel = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="CUDA is installed only on x86-64 Linux"
)
requires_no_gpu = pytest.mark.skipif(bool(cuda.get_gpu_identity()), reason="this machine has a GPU")


@requires_gpu_wheel
def test_pip_installs_every_library_that_the_cuda_provider_links_against():
    package_directory = Path(onnxruntime.__file__).parent
    provider = package_directory / "capi" / "libonnxruntime_providers_cuda.so"
    pip_directories = [str(path) for path in package_directory.parent.glob("nvidia/*/lib")]
    environment = {"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": os.pathsep.join(pip_directories)}
    listing = subprocess.run(["ldd", provider], env=environment, capture_output=True, text=True, check=True).stdout
    locations = dict(re.findall(r"(\S+) => (not found|\S+)", listing))
    del locations["libcuda.so.1"]  # The driver supplies it.
    assert [name for name, location in locations.items() if location == "not found"] == []
    # A CUDA toolkit on this machine must not hide a missing dependency.
    cuda_libraries = {name: location for name, location in locations.items() if name.startswith(("libcu", "libnv"))}
    assert cuda_libraries
    assert {
        name for name, location in cuda_libraries.items() if str(Path(location).parent) not in pip_directories
    } == set()


@requires_gpu_wheel
def test_missing_cuda_library_is_named(monkeypatch):
    def load_library(path):
        if "curand" in path:
            raise OSError("libcurand.so.10: cannot open shared object file")

    monkeypatch.setattr(ctypes, "CDLL", load_library)
    with pytest.raises(cuda.GpuUnavailableError, match=r"libcurand\.so\.10.*pip install"):
        cuda.load_cuda_libraries()


@requires_no_gpu
def test_missing_tensorrt_library_is_named():
    with pytest.raises(cuda.GpuUnavailableError, match=r"libnvinfer\.so\.10.*tensorrt-cu13-libs"):
        cuda.load_tensorrt_libraries()


@requires_gpu_wheel
@requires_no_gpu
@pytest.mark.parametrize("device", ["cuda", "tensorrt"])
def test_requested_gpu_without_a_driver_is_an_error(narrator, device, tmp_path):
    with pytest.raises(cuda.GpuUnavailableError, match=f"{device} is not working.*NVIDIA driver"):
        ImageEncoder(narrator.bundle, load_settings(model={"device": device}).model, tmp_path)


def test_io_bound_fp16_graph_matches_the_int8_graph(narrator):
    bundle = ensure_graphs(narrator.bundle, FP16_IMAGE_GRAPH)
    session = create_session(bundle.directory / FP16_IMAGE_GRAPH)
    encoder = gpu.IoBoundEncoder(session, bundle.manifest.image_size, bundle.manifest.visual_dim, "cpu")
    frames = [Frame.from_rgb(load_photograph(name)) for name in ("coffee.png", "chelsea.png", "rocket.jpg")]
    images = [narrator.encoder.resize_frame(frame) for frame in frames]
    cosines = np.vecdot(l2_normalize(encoder(images)), np.stack(narrator.encoder.encode_images(images)))
    assert cosines.shape == (3, 2)
    assert cosines.min() > 0.99


def test_engine_directory_depends_on_the_gpu(narrator, tmp_path):
    directories = {gpu.get_engine_directory(narrator.bundle, name, tmp_path) for name in ("Orin", "L4")}
    assert len(directories) == 2
