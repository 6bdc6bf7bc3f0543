"""A network and its metadata in one safetensors file."""

import re
from collections.abc import Mapping
from dataclasses import replace

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from unitbox.errors import UnitBoxError, format_exception_reason
from unitbox.media.files import PathLike, write_file
from unitbox.metadata import ModelMetadata
from unitbox.networks import Network, build_network
from unitbox.networks.layers import PIXEL_MEAN, PIXEL_STD

CONVNEXT_BACKBONE = "convnext_tiny.in12k_ft_in1k"  # What the network `convnext` of release 0.2.0 was built on.


def save_tensors(path: PathLike, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    contiguous = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_file(path, safetensors.torch.save(contiguous, metadata), durable=True)


def load_tensors(path: PathLike) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            # Copies, because Windows cannot replace a file while a tensor is mapped from it.
            return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except FileNotFoundError as error:
        raise UnitBoxError(f"{path}: No such file or directory") from error
    except (OSError, safetensors.SafetensorError) as error:
        raise UnitBoxError(f"{path}: not a whole safetensors checkpoint ({format_exception_reason(error)})") from error


def save_checkpoint(path: PathLike, network: nn.Module, metadata: ModelMetadata, *, half: bool = False) -> None:
    """If `half` is true, store the kernels in float16. Batch-norm statistics may exceed its range, and stay float32."""
    tensors = {
        name: tensor.half() if half and tensor.ndim == 4 else tensor for name, tensor in network.state_dict().items()
    }
    save_tensors(path, tensors, metadata.to_metadata())


def load_checkpoint(path: PathLike) -> tuple[Network, ModelMetadata]:
    """Return the network in evaluation mode, and its metadata."""
    tensors, header = load_tensors(path)
    tensors, metadata = migrate_checkpoint(tensors, ModelMetadata.from_metadata(header, path))
    return restore_network(tensors, metadata, path), metadata


def restore_network(tensors: Mapping[str, Tensor], metadata: ModelMetadata, path: PathLike) -> Network:
    """Build the network that `metadata` describes, with the state dict `tensors` read from `path`."""
    try:
        with torch.device("meta"):  # Allocate nothing until the file is known to hold tensors of the declared shapes.
            expected = build_network(metadata.network, metadata.options).state_dict()
    except UnitBoxError as error:
        raise UnitBoxError(f"{path}: {error}") from error
    if _get_shapes(expected) != _get_shapes(tensors):
        raise UnitBoxError(f"{path}: its weights do not fit the {metadata.network} network")
    with torch.random.fork_rng(devices=[]):
        network = build_network(metadata.network, metadata.options)
    network.load_state_dict(tensors)
    return network.eval()


def migrate_checkpoint(tensors: dict[str, Tensor], metadata: ModelMetadata) -> tuple[dict[str, Tensor], ModelMetadata]:
    """Convert a checkpoint or a training state of release 0.2.0. Anything else is returned unchanged."""
    if metadata.network == "convnext":
        options = {"backbone": CONVNEXT_BACKBONE, "mean": [PIXEL_MEAN] * 3, "std": [PIXEL_STD] * 3}
        tensors = {re.sub(r"(^|/)(stem|stages)\.", r"\1backbone.\2_", name): value for name, value in tensors.items()}
        return tensors, replace(metadata, network="timm", options=options)
    if metadata.network == "landmarks":
        return _remove_opinion_head(tensors), metadata
    return tensors, metadata


def _remove_opinion_head(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Remove the `opinion.*` weights and their optimiser state, which is keyed by parameter index."""
    head_shapes = {name: value.shape for name, value in tensors.items() if re.search(r"(^|/)opinion\.", name)}
    matches = {name: re.fullmatch(r"optimizer/0\.(\d+)\.(\w+)", name) for name in tensors}
    # No other parameter of the landmark network has the shape of the head's weight or bias.
    removed = {
        int(match[1]) for name, match in matches.items() if match and tensors[name].shape in head_shapes.values()
    }
    migrated = {}
    for name, match in matches.items():
        if match and (index := int(match[1])) not in removed:
            migrated[f"optimizer/0.{index - sum(other < index for other in removed)}.{match[2]}"] = tensors[name]
        elif not match and name not in head_shapes:
            migrated[name] = tensors[name]
    return migrated


def _get_shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
