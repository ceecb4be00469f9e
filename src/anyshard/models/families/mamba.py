"""Mamba and its hybrids. Only a fused kernel for training on a GPU is handed these layers' weights."""

from anyshard.models.families.family import Family

FAMILY = Family(
    model_type="mamba",
    relatives=("mamba2", "falcon_mamba", "falcon_h1", "bamba", "granitemoehybrid", "nemotron_h", "zamba2"),
    called_layers=lambda config: ("*.x_proj", "*.out_proj"),
)
