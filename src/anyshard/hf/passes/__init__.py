"""The steps that turn a skeleton into a working model. `load_model` runs them in order."""
