"""The conversion of recipe format 1 to format 2."""

import sys
from collections.abc import Mapping
from typing import Any

from unitbox.errors import UnitBoxError
from unitbox.metadata import migrate_views
from unitbox.nn.checkpoints import CONVNEXT_BACKBONE

RENAMED_KEYS = {
    "average": "ema_decay",
    "core": "center_sampling_ratio",
    "covered_share": "occlusion_prob",
    "decay": "lr_decay_fraction",
    "frozen_statistics": "freeze_batch_norm",
    "head_rate": "head_lr_multiplier",
    "lone_share": "background_mask_prob",
    "mosaic_share": "mosaic_prob",
    "negative_share": "negative_prob",
    "random_share": "random_crop_prob",
    "reuse": "echo_factor",
    "ring": "ignore_ratio",
    "soft_share": "blur_prob",
    "stretch": "aspect_jitter",
    "turned_share": "rotate90_prob",
    "views": "pyramid",
}
REMOVED_RECIPES = {
    "lite-pruned": "extend lite-wide with network_options: {} instead",
    "paper-model": "use paper-gpu, or paper-cpu without a GPU",
}


def migrate_recipe(fields: Mapping[Any, Any], source: str) -> dict[Any, Any]:
    """Return the `fields` of one file, or of the overrides, in format 2.

    No key changed its meaning, so this applies to any `format_version` up to 2, and to fields without one.
    """
    migrated = {RENAMED_KEYS.get(key, key): value for key, value in fields.items()}
    for old_key, new_key in RENAMED_KEYS.items():
        if old_key in fields and new_key in fields:
            raise UnitBoxError(f"{source}: {old_key} is the former name of {new_key}; set only {new_key}")
    if migrated.get("format_version") == 1:
        del migrated["format_version"]
    if isinstance(fields.get("views"), dict):
        try:
            migrated["pyramid"] = migrate_views(fields["views"])
        except ValueError as error:
            raise UnitBoxError(f"{source}: {error}") from error
    if isinstance(fields.get("required"), dict):
        migrated["required"] = {RENAMED_KEYS.get(key, key): value for key, value in fields["required"].items()}
    if migrated.get("network") == "convnext":
        migrated |= {"network": "timm", "backbone": CONVNEXT_BACKBONE}
    if migrated.pop("doubtful", None) is not None:
        print(f"{source}: doubtful is ignored, since the landmark network no longer rescores boxes", file=sys.stderr)
    return migrated
