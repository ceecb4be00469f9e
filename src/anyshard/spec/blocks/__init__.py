"""One file for each kind of block."""

from anyshard.spec.blocks.attention import Attention
from anyshard.spec.blocks.mlp import Mlp
from anyshard.spec.blocks.moe import Moe

Block = Attention | Mlp | Moe
