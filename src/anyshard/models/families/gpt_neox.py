"""GPT-NeoX and Pythia, whose fused layer gives each head's query, key and value in turn."""

from anyshard.models.families.family import Family
from anyshard.models.styles import PER_HEAD

FAMILY = Family(model_type="gpt_neox", styles={"layers.*.attention.query_key_value": PER_HEAD})
