"""Serves many requests at once from a model that stays loaded on its ranks."""
