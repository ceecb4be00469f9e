"""The model spec: a model as plain, versioned data, which the planner, the engine and `model.generate` all read."""
