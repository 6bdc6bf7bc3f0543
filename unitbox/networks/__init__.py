"""Networks that map images to named output tensors."""

from collections.abc import Mapping
from typing import Any

from unitbox.errors import UnitBoxError, format_exception_reason
from unitbox.networks.base import Network
from unitbox.networks.landmarks import Landmarks
from unitbox.networks.lite import Lite
from unitbox.networks.timm_backbone import TimmDetector
from unitbox.networks.vgg16 import Vgg16

NETWORKS: dict[str, type[Network]] = {"lite": Lite, "vgg16": Vgg16, "timm": TimmDetector, "landmarks": Landmarks}


def build_network(name: str, options: Mapping[str, Any]) -> Network:
    try:
        return NETWORKS[name](**options)
    except (KeyError, TypeError, ValueError) as error:
        raise UnitBoxError(f"cannot build network {name!r}: {format_exception_reason(error)}") from error
