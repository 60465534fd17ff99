"""What every package shares. It is internal: nothing here is a public name."""
