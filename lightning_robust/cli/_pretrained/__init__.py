"""Pretrained classifiers of timm and transformers, by their name on the Hugging Face Hub or from a folder."""
