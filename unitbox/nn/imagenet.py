"""ImageNet initial weights, the only download in the package."""

import os

from unitbox.errors import UnitBoxError, format_exception_reason
from unitbox.networks import Network
from unitbox.nn.checkpoints import load_tensors


def load_imagenet_weights(network: Network, path: str | None = None) -> None:
    """Load timm's weights for the backbone of `network`, from the hub or from the safetensors file at `path`."""
    if not network.imagenet_name:
        raise UnitBoxError("this network has no ImageNet weights; pass --init random")
    if path is None:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        import timm

        config = timm.get_pretrained_cfg(network.imagenet_name)
        if not (config and config.hf_hub_id):
            raise UnitBoxError(f"timm has no pretrained weights for {network.imagenet_name}; pass --init random")
        try:
            weights = timm.models.load_state_dict_from_hf(config.hf_hub_id)
        except Exception as error:  # The hub client's errors share no base class.
            raise UnitBoxError(
                f"cannot download the ImageNet weights {network.imagenet_name} ({format_exception_reason(error)}); "
                "pass a local copy as --imagenet-file"
            ) from error
    else:
        weights, _ = load_tensors(path)
    try:
        network.load_imagenet(weights)
    except (KeyError, RuntimeError, ValueError) as error:
        raise UnitBoxError(
            f"{path or 'init'}: expected the weights of {network.imagenet_name}, and a network no wider or deeper than "
            "they are; otherwise pass --init random, or --init with a checkpoint"
        ) from error
