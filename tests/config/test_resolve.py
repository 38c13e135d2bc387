"""Presets and the planner. Resolving is pure, so nothing here trains."""

from dataclasses import replace

import pytest
import timm
import torch
from helpers import read_split, tiny_net

from toughen import Threat, ToughenError
from toughen.config import (
    ComputeBudget,
    DataSummary,
    ModelSummary,
    choose_model,
    make_request,
    recipe_names,
    resolve_config,
)
from toughen.data import ImageStatistics
from toughen.engine import forward_operations
from toughen.models import build

PHOTOS = ImageStatistics(
    (3, 32, 32), [0.5] * 3, [0.25] * 3, looks_like_handwriting=False, has_mirrorable_classes=True
)
CIFAR = DataSummary(PHOTOS, classes=10, training_images=50_000)
RESNET = ModelSummary(has_batch_norm=True, typical_weight=0.02, forward_operations=1e8, parameters=10**6)
PLAIN = replace(RESNET, has_batch_norm=False)
PRETRAINED = replace(RESNET, learned_from="it is pretrained")


def resolved(data=CIFAR, model=RESNET, operations=None, **settings):
    if operations is None:
        return resolve_config(make_request(None, [settings]), data, model).config
    request = make_request(None, [settings | {"minutes": 1}])
    return resolve_config(request, data, model, ComputeBudget(operations, "cpu")).config


def test_the_real_sets_get_the_threats_and_augmentation_of_their_literature(real_data):
    mnist, cifar = (
        resolved(replace(CIFAR, statistics=ImageStatistics.of(read_split(real_data / name, "test", 1000))))
        for name in ("mnist", "cifar10")
    )
    assert (mnist.preset, mnist.threat, mnist.augment.crop) == ("handwriting", Threat("linf", 0.3), 0)
    assert (cifar.preset, cifar.threat, cifar.augment.crop) == ("photos", Threat("linf", 8 / 255), 4)
    assert not mnist.augment.flip


def test_a_named_method_gets_the_usual_recipe_of_the_papers():
    config = resolved(method="pgd")
    assert (config.epochs, config.eps_warmup, config.average) == (30, 0, 0)
    assert (config.optimizer.name, config.lr, config.batch_size, config.augment.flip) == ("sgd", 0.1, 128, True)
    assert choose_model(make_request(), CIFAR) == "preactresnet18"


@pytest.mark.parametrize(
    ("job", "optimizer"),
    [
        ({"method": "pgd"}, "sgd"),
        ({"method": "pgd", "model": PLAIN}, "adamw"),
        ({"model": PRETRAINED}, "adamw"),
        ({"operations": 1e14}, "muon"),
        ({}, "muon"),
    ],
)
def test_the_learning_rate_changes_nothing_else(job, optimizer):
    default = resolved(**job)
    assert default.optimizer.name == optimizer
    for lr in (1e-4, 0.009, 0.01, 0.5):
        assert resolved(**job, lr=lr) == default.model_copy(update={"lr": lr})


def test_a_preset_can_be_asked_for():
    assert resolved(preset="Handwriting").threat == Threat("linf", 0.3)
    assert resolved(preset="handwriting", eps=0.2).eps == 0.2
    assert resolved(preset="finetune") == resolved(model=PRETRAINED)
    assert resolved(model=PRETRAINED, preset="photos") == resolved()
    with pytest.raises(ToughenError, match="did you mean photos"):
        resolved(preset="photo")


def test_only_training_makes_a_module_count_as_trained():
    fresh = tiny_net()
    fresh(torch.rand(4, 3, 8, 8))  # moves BatchNorm's statistics, but teaches nothing
    assert ModelSummary.of(fresh, None).learned_from is None
    transformer = timm.create_model("test_vit")
    assert ModelSummary.of(transformer, None).learned_from is None
    transformer(torch.rand(2, 3, 160, 160)).square().sum().backward()
    torch.optim.SGD(transformer.parameters(), 0.1).step()
    assert ModelSummary.of(transformer, None).learned_from is not None


def planned_model(operations, data=CIFAR):
    return choose_model(make_request(None, [{"minutes": 1}]), data, ComputeBudget(operations, "cpu"))


def test_more_time_buys_a_larger_model_as_far_as_there_are_images():
    with torch.device("meta"):
        models = [build(planned_model(10.0**power), PHOTOS.shape, 10) for power in range(13, 20)]
    sizes = [sum(parameter.numel() for parameter in model.parameters()) for model in models]
    assert sizes == sorted(sizes)
    assert sizes[0] < 1e6
    assert sizes[-1] > 1e7
    few = replace(CIFAR, training_images=300)
    assert planned_model(1e19, few).startswith("compact")
    assert planned_model(1e19, replace(few, extra_images=10**6)).startswith("wrn")


def test_more_time_never_buys_a_smaller_model_on_few_images():
    few = replace(CIFAR, training_images=2000)
    names = [planned_model(epochs * 3e11, few) for epochs in (5, 13, 19, 25)]
    assert names == sorted(names)
    assert names[0] != names[-1]


def test_a_small_network_needs_few_epochs_and_a_large_one_twelve():
    def operations(name, epochs):
        forward = forward_operations(build(name, PHOTOS.shape, 10), torch.rand(1, *PHOTOS.shape))
        return epochs * CIFAR.training_images * 5 * forward / 0.4

    assert planned_model(operations("compactfc-1-24-silu", 3)) == "compactfc-1-24-silu"
    assert planned_model(operations("compact-2-96-silu", 11)) == "compactfc-1-64-silu"
    assert planned_model(operations("compact-2-96-silu", 13)) == "compact-2-96-silu"


def test_the_users_choices_win_over_the_plan():
    assert resolved(operations=1e14).method == "nfgsm+ce"
    assert resolved(operations=1e14, eps=16 / 255).parts["pgd"]["steps"] > 1
    assert resolved(operations=1e14, pgd={"steps": 3}).method == "pgd+ce"
    assert resolved(operations=1e14, ce={"smoothing": 0.1}).method == "nfgsm+ce"
    assert resolved(operations=1e14, method="NFGSM").eps_warmup == 0.5
    assert resolved(operations=1e14, optimizer="sgd").lr == 0.1


@pytest.mark.parametrize("operations", [None, 1e14])
def test_without_a_method_the_threat_chooses_one(operations):
    assert resolved(operations=operations).method == "nfgsm+ce"
    assert resolved(operations=operations, preset="handwriting").method == "atta+ce"
    for threat in ({"norm": "l2"}, {"eps": 16 / 255}, {"norm": "patch"}):
        config = resolved(operations=operations, **threat)
        assert (config.method, config.parts["pgd"]["steps"]) == ("pgd+ce", 5 if operations else 10)


def test_awp_is_added_where_the_model_would_overfit():
    few = replace(CIFAR, training_images=2000)
    for length in ({}, {"operations": 1e14}):
        assert resolved(few, **length).method == "nfgsm+ce+awp"
        assert resolved(CIFAR, **length).method == "nfgsm+ce"
        assert resolved(replace(few, extra_images=10**6), **length).method == "nfgsm+ce"
    assert resolved(few, epochs=2).method == "nfgsm+ce"
    gammas = [resolved(few, epochs=epochs).parts["awp"]["gamma"] for epochs in (10, 40, 1000)]
    assert gammas == [0.01, 0.02, 0.03]
    preactresnet = ModelSummary.of(build("preactresnet18", PHOTOS.shape, 10), None)
    assert resolved(model=preactresnet, epochs=200).parts["awp"]["gamma"] == 0.01  # as Wu et al. train it


def test_fine_tuning_gets_more_epochs_of_a_cheaper_method():
    planned, named = resolved(model=PRETRAINED), resolved(model=PRETRAINED, method="pgd")
    assert (planned.method, planned.epochs, named.epochs) == ("nfgsm+ce", 60, 20)
    assert (planned.optimizer, planned.lr) == (named.optimizer, named.lr)
    assert resolved(model=PRETRAINED, epochs=3).epochs == 3
    assert resolved(model=PRETRAINED, operations=1e14).epochs is None


def test_a_run_of_fixed_epochs_keeps_its_validation():
    assert resolved().validation == resolved(method="pgd").validation > 0


def test_a_setting_of_a_part_needs_its_method():
    with pytest.raises(ToughenError, match="--method nfgsm"):
        resolved(nfgsm={"noise": 1})


def test_every_built_in_recipe_names_its_method():
    assert not [name for name in recipe_names() if make_request(name).leaves_method_open]
