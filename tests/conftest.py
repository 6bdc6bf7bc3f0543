import gc
import hashlib
import os
import signal
from pathlib import Path

import pytest
from support import (
    make_scenes,
    write_yolo,
)

from unitbox import Detector
from unitbox.media.files import write_file

os.environ.setdefault("OMP_NUM_THREADS", "1")  # The tests run in parallel already.
# Training and detection set their own thread counts, and a spin-waiting thread takes a core from another worker.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# A shell's background job ignores Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(100_000)  # At the default, collection takes a tenth of the tests that import or trace PyTorch.


def pytest_collection_modifyitems(items):
    import torch

    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
    # A slow test that starts last leaves the other workers idle.
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


@pytest.fixture(autouse=True)
def restore_torch_thread_count():
    """Training sets PyTorch's global thread count, which later tests would inherit."""
    import torch

    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session")
def export_cache_directory(tmp_path_factory):
    """A directory that the workers of this run share."""
    root = tmp_path_factory.getbasetemp()
    directory = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "export-cache"
    directory.mkdir(exist_ok=True)
    return directory


@pytest.fixture
def cache_exports(export_cache_directory, monkeypatch):
    """Trace and quantise once per run for identical arguments. Every export still verifies its own graph."""
    import onnx

    from unitbox.export import graph, quantisation

    trace_network, quantise_model = graph.trace_network, quantisation.quantise_model

    def load_or_create(key, create_model):
        path = export_cache_directory / hashlib.sha256(repr(key).encode()).hexdigest()
        if not path.exists():
            write_file(path, create_model().SerializeToString())
        return onnx.load_from_string(path.read_bytes())

    def compute_digests(arrays):
        return [(array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()) for array in arrays]

    def trace_cached(network):
        tensors = [tensor.numpy() for tensor in network.state_dict().values()]
        key = type(network), network.options, network.training, compute_digests(tensors)
        return load_or_create(key, lambda: trace_network(network))

    def quantise_cached(model, batches, heads):
        key = hashlib.sha256(model.SerializeToString()).digest(), compute_digests(batches), heads
        return load_or_create(key, lambda: quantise_model(model, batches, heads))

    monkeypatch.setattr(graph, "trace_network", trace_cached)
    monkeypatch.setattr(quantisation, "quantise_model", quantise_cached)


@pytest.fixture
def narrow_vgg16(monkeypatch):
    """Keep every layer of `Vgg16`, with fewer channels. Stages 4 and 5 still use Winograd's algorithm."""
    monkeypatch.setattr(
        "unitbox.networks.vgg16._STAGES", ((16, 16), (32, 32), (64, 64, 64), (64, 64, 512), (64, 64, 512))
    )


@pytest.fixture(scope="session")
def detector():
    return Detector()


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("UNITBOX_DATA"):
        pytest.skip("set UNITBOX_DATA to the directory that data/README.md describes")
    return Path(os.environ["UNITBOX_DATA"]).resolve()


@pytest.fixture(scope="session")
def own_labels(tmp_path_factory):
    root = tmp_path_factory.mktemp("labels")
    write_yolo(root, make_scenes(12))
    return root
