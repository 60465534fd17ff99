"""What a few passes reveal about a model."""
