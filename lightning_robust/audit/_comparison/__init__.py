"""Comparing two audits of the same samples."""
