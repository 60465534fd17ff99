"""Corrupted images: made on the fly, or read from the published files of CIFAR-10-C and CIFAR-100-C."""

from lightning_robust.corruptions._generated import corrupt

__all__ = ["corrupt"]
