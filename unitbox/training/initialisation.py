"""The model that a run starts from."""

from dataclasses import replace
from pathlib import Path

import torch

from unitbox.errors import UnitBoxError
from unitbox.metadata import ModelMetadata, resolve_model_path
from unitbox.networks import Lite, Network, build_network
from unitbox.nn.checkpoints import load_checkpoint
from unitbox.nn.imagenet import load_imagenet_weights
from unitbox.nn.model import create_metadata
from unitbox.training.recipe import Recipe
from unitbox.training.tasks import get_task_class


def create_initial_model(recipe: Recipe) -> tuple[Network, ModelMetadata]:
    torch.manual_seed(recipe.seed)
    network, metadata = _load_trained_model(recipe) if recipe.is_finetuning else _create_untrained_model(recipe)
    overrides = {name: getattr(recipe, name) for name in ("decoder", "threshold", "pyramid")}
    return network, replace(metadata, **{name: value for name, value in overrides.items() if value is not None})


def resolve_initial_checkpoint(recipe: Recipe) -> Path:
    model = get_task_class(recipe).bundled_model if recipe.init == "bundled" else recipe.init
    return resolve_model_path(model, checkpoint=True)


def _create_untrained_model(recipe: Recipe) -> tuple[Network, ModelMetadata]:
    name = recipe.get_network_name() or "vgg16"
    network = build_network(name, recipe.get_network_options())
    if recipe.init == "imagenet":
        load_imagenet_weights(network, recipe.imagenet_file)
    return network, create_metadata(name, network)


def _load_trained_model(recipe: Recipe) -> tuple[Network, ModelMetadata]:
    network, metadata = load_checkpoint(resolve_initial_checkpoint(recipe))
    name = recipe.get_network_name()
    if name == metadata.network or (name is None and metadata.stride):  # With no name, any detector is accepted.
        requested = build_network(metadata.network, metadata.options | recipe.get_network_options())
        if requested.options == network.options:
            return network, metadata
        if isinstance(requested, Lite) and isinstance(network, Lite) and requested.can_contain(network):
            requested.widen_from(network)
            return requested, replace(metadata, options=requested.options)
    raise UnitBoxError(
        f"init={recipe.init} is {metadata.network} with {metadata.options}, not the recipe's network "
        f"{name or 'of a detector'} with {recipe.get_network_options()}"
    )
