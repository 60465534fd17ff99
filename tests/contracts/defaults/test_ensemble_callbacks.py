"""At its defaults, each ensemble callback moves what its card names, on held-out digits, and keeps clean accuracy."""

import torch
from torch import nn

from lightning_robust.attacks import PGD
from lightning_robust.callbacks import ADP, DVERGE, GAL, IGAT, PDD, TRS, AdvEOAP, EnsemblePenalty
from lightning_robust.ensembles import input_gradients
from lightning_robust.metrics import AdversarialAccuracy, CleanAccuracy
from tests.contracts.defaults.ordinary import ThreeNets, digits, measured, plainly_trained, shows_default, trained

EPS = 0.1


def with_and_without(callback):
    module, plain = trained(ThreeNets, callback, epochs=3), plainly_trained(ThreeNets, epochs=3)
    assert measured(CleanAccuracy(), module) > measured(CleanAccuracy(), plain) - 0.05
    return module, plain


def robust_accuracy(module):
    return measured(AdversarialAccuracy(PGD(EPS, steps=10)), module)


def same_wrong_class(module):
    """How often two members favour the same one."""
    x, y = digits()[1]
    favoured = torch.stack([net(x).scatter(1, y[:, None], -torch.inf).argmax(dim=1) for net in module.net])
    return (favoured == favoured.roll(1, dims=0)).float().mean().item()


def gradients(module):
    x, y = digits()[1]
    x = x.clone().requires_grad_()
    losses = [nn.functional.cross_entropy(net(x), y, reduction="sum") for net in module.net]
    return torch.stack([torch.autograd.grad(loss, x)[0].flatten(1) for loss in losses])


def cosines(module):
    each = gradients(module)
    return nn.functional.cosine_similarity(each, each.roll(1, dims=0), dim=-1, eps=1e-20)


def accuracy_under_anothers_attack(module):
    x, y = digits()[1]
    attacked = [PGD(EPS, steps=3, early_stop=False)(net, x, y) for net in module.net]
    right = [net(attacked[index - 1]).argmax(dim=1) == y for index, net in enumerate(module.net)]
    return torch.stack(right).float().mean().item()


@shows_default(AdvEOAP)
def test_adveoap_gains_robustness_with_members_that_favour_different_wrong_classes():
    module, plain = with_and_without(AdvEOAP(PGD(EPS, steps=1)))
    assert same_wrong_class(module) < same_wrong_class(plain) - 0.3
    assert robust_accuracy(module) > robust_accuracy(plain) + 0.04


@shows_default(ADP)
def test_adp_makes_members_favour_different_wrong_classes():
    module, plain = with_and_without(ADP())
    assert same_wrong_class(module) < same_wrong_class(plain) - 0.4


@shows_default(GAL)
def test_gal_turns_the_members_gradients_apart():
    module, plain = with_and_without(GAL())
    assert cosines(module).mean() < cosines(plain).mean() - 0.2


@shows_default(TRS)
def test_trs_makes_the_members_gradients_orthogonal_and_short_and_gains_robustness():
    module, plain = with_and_without(TRS())
    assert cosines(module).abs().mean() < 0.4 * cosines(plain).abs().mean()
    assert gradients(module).square().mean() < 0.8 * gradients(plain).square().mean()
    assert robust_accuracy(module) > robust_accuracy(plain) + 0.05  # the paper's weights pass all but this


@shows_default(DVERGE)
def test_dverge_makes_each_member_resist_attacks_on_the_others():
    module, plain = with_and_without(DVERGE(eps=2.5 * EPS))  # the card's rule for the radius
    assert accuracy_under_anothers_attack(module) > accuracy_under_anothers_attack(plain) + 0.03


@shows_default(PDD)
def test_pdd_turns_the_members_gradients_apart():
    module, plain = with_and_without(PDD())
    assert cosines(module).mean() < cosines(plain).mean() - 0.06


@shows_default(IGAT)
def test_igat_leaves_fewer_inputs_that_fool_the_whole_ensemble():
    module, plain = with_and_without(IGAT(PGD(EPS, steps=1)))
    assert robust_accuracy(module) > robust_accuracy(plain) + 0.08


@shows_default(EnsemblePenalty)
def test_ensemble_penalty_lowers_the_function_of_its_card():
    def shared_gradient(members, x, y):
        return input_gradients(members, x, y).mean(dim=0).norm(dim=1).mean()

    module, plain = with_and_without(EnsemblePenalty(shared_gradient))
    ours, theirs = (gradients(each).mean(dim=0).norm(dim=1).mean() for each in (module, plain))
    assert ours < 0.93 * theirs
