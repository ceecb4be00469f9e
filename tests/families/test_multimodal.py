"""A checkpoint that was saved with its vision tower gives its text model."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForImageTextToText

import anyshard as ash
from tests.families.configs import HIDDEN, tiny_config
from tests.ranks import on
from tests.tiny import padded_batch

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = TOWER | {"image_size": 28, "patch_size": 14}
QWEN = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": HIDDEN}
PROJECTOR = dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 16)
CASES = {
    "gemma3": ("gemma3_text", PATCHES),
    "qwen3_5": ("qwen3_5_text", QWEN),
    "llama4": ("llama4_text", PATCHES | PROJECTOR),
    "llava": ("llama", PATCHES),
    "llava_next": ("mistral", PATCHES),
    "llava_onevision": ("qwen2", PATCHES),
    "internvl": ("qwen2", PATCHES),
    "mistral3": ("mistral", PATCHES),
}


@pytest.mark.parametrize("model_type", CASES)
@on(2)
def test_the_text_model_gives_the_whole_models_logits(model_type, tmp_path):
    text_type, vision = CASES[model_type]
    config = AutoConfig.for_model(model_type, text_config=tiny_config(text_type).to_dict(), vision_config=dict(vision))
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    dist.barrier()
    dense, model = AutoModelForImageTextToText.from_pretrained(tmp_path), ash.from_pretrained(tmp_path, ash.init())
    ids = padded_batch()["input_ids"]
    assert model.config.model_type == text_type and not any("vis" in name for name in model.state_dict())
    assert_close(model(ids).logits, dense(input_ids=ids).logits, rtol=1e-4, atol=2e-5)
