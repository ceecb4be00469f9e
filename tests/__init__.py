import os

import torch

# Triton reads this once, as torch or transformers imports it.
os.environ.setdefault("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))
