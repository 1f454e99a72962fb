"""Changes to a converted model, by which stability.py looks for the cause of its loss at high learning rates.

Each takes the model, and returns the one to train.
"""

from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def sides(model):
    """Each projection of q or k, with its norm and a mask of its ballast rows."""
    for layer, ballast in zip(model.model.layers, model.config.qk_norm_ballast, strict=True):
        for side in "qk":
            projection, norm = (getattr(layer.self_attn, f"{side}_{part}") for part in ("proj", "norm"))
            channels = torch.arange(projection.out_features) % model.config.head_dim
            yield projection, norm, torch.isin(channels, torch.tensor(ballast[f"{side}_channels"]))


def without_rows(rows, gradient):
    return gradient.index_fill(0, rows, 0)


def freeze_ballast_rows(model):
    for projection, _, is_ballast in sides(model):
        for parameter in projection.parameters():
            parameter.register_hook(partial(without_rows, is_ballast.nonzero()[:, 0]))
    return model


def freeze_gains(model):
    for _, norm, _ in sides(model):
        norm.requires_grad_(False)
    return model


@torch.no_grad()
def drop_norms(model):
    """A Llama again, with the balanced q and k. It takes a model that was converted without biases."""
    for projection, _, is_ballast in sides(model):
        projection.weight[is_ballast] = 0
    settings = {key: value for key, value in model.config.to_dict().items() if key != "model_type"}
    llama = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **settings))
    llama.load_state_dict({name: model.get_parameter(name) for name in llama.state_dict()})
    return llama


@torch.no_grad()
def raise_gains(model, factor):
    for _, norm, _ in sides(model):
        norm.weight *= factor
    return model


@torch.no_grad()
def enlarge_weights(model, factor):
    """The norms undo this, so all that it changes is the size of Adam's steps beside the weights."""
    for projection, _, _ in sides(model):
        for parameter in projection.parameters():
            parameter *= factor
    return model
