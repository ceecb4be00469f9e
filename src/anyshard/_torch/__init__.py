"""torch's private interface, so that a new torch release has one package to check."""

# ruff: noqa: F403
from anyshard._torch.autograd import *
from anyshard._torch.compiler import *
from anyshard._torch.dataloader import *
from anyshard._torch.distributed import *
from anyshard._torch.meta_writes import *
from anyshard._torch.modules import *
from anyshard._torch.ops import *
from anyshard._torch.optimizers import *
from anyshard._torch.patching import *
from anyshard._torch.tensors import *
