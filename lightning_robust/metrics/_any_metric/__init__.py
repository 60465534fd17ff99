"""What it takes to give any metric of torchmetrics the outputs of a model, and to aim an attack at it."""
