"""BLOOM, which reads these layers' weights only if its config sets `slow_but_exact`."""

from anyshard.models.families.family import Family

FAMILY = Family(
    model_type="bloom", called_layers=lambda config: () if config.slow_but_exact else ("*.dense", "*.dense_4h_to_h")
)
