"""Choosing, from what a watched step did, its prediction and its labels."""
