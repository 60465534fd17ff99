"""Training against the loss that a step returns, where that is none that the library knows."""
