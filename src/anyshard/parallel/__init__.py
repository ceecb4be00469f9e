"""The two ways to divide a model's work: `data` divides the batch, and `tensor` the weights. `masks` serves both."""
