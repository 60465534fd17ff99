"""What an audit does differently for each task."""
