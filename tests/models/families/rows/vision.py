"""ViT, DINOv2, CLIP, and the ResNets that timm writes."""

from dataclasses import replace

import numpy as np
import timm
import torch

from ...pretrained import tiny
from ..row import Row

TOWER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES = TOWER | {"image_size": 32, "patch_size": 8}
SQUARES = tiny.IMAGES[:, :, :32]
# The end token comes at a different place in each text, and once twice.
TOKENS = np.minimum(tiny.TOKENS, 47)
TOKENS[[0, 1, 2, 2], [5, 12, 3, 9]] = 48
TEXT = TOWER | {"intermediate_size": 64, "vocab_size": 50, "max_position_embeddings": 32}
TEXT |= {"hidden_size": 64, "bos_token_id": 0, "eos_token_id": 48}
TOWERS = {"vision_config": SIZES | {"intermediate_size": 64}, "text_config": TEXT}


class AnySize(Row):
    """Burnish interpolates the positions whenever the size calls for it."""

    def call(self, theirs, inputs):
        tensors = {name: torch.tensor(x) for name, x in inputs.items()}
        return self.output(theirs(**tensors, interpolate_pos_encoding=True))


class Timm(Row):
    model_type = "timm_wrapper"

    def write(self, folder):
        torch.manual_seed(0)
        model = tiny.randomized(timm.create_model(self.architecture, **self.options))
        timm.models._hub.save_for_hf(
            model, folder, model_args=self.options, safe_serialization=True
        )
        return self.read(folder)

    def read(self, folder):
        return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()

    def call(self, theirs, inputs):
        return theirs(torch.tensor(inputs["pixel_values"]))


VIT = AnySize(
    "ViTForImageClassification",
    SIZES | {"intermediate_size": 64, "num_labels": 7},
    inputs={"pixel_values": SQUARES},
    lengths={"pixel_values": 2},
    lora_targets=["q_proj", "v_proj", "fc1"],
)
DINOV2 = Row(
    "Dinov2ForImageClassification",
    SIZES | {"image_size": 48, "num_labels": 7},
    inputs={"pixel_values": tiny.IMAGES},
    lengths={"pixel_values": 2},
    lora_targets=["q_proj", "o_proj", "fc2"],
)
CLIP = Row(
    "CLIPModel",
    TOWERS | {"projection_dim": 32},
    inputs={"pixel_values": SQUARES, "input_ids": TOKENS},
    lengths={"input_ids": 1},
    output=lambda result: result.logits_per_image,
    lora_targets=["q_proj", "out_proj"],
)
LEFT_PADDED = (np.arange(24) >= np.array([[0], [4], [2]])).astype(np.int64)
TIMM = Timm(
    "resnet18",
    {"layers": [2, 1, 1, 1], "channels": [8, 16, 16, 32], "num_classes": 7},
    inputs={"pixel_values": np.tile(tiny.IMAGES, (1, 1, 2, 2))},
    lengths={"pixel_values": 2},
)
ROWS = [
    VIT,
    VIT.variant("ViTModel", qkv_bias=False, hidden_act="relu", layer_norm_eps=0.1),
    VIT.variant(image_size=48),
    DINOV2,
    replace(
        DINOV2.variant("Dinov2Model", use_swiglu_ffn=True, use_mask_token=False, mlp_ratio=3),
        lora_targets=["gate_proj", "down_proj"],
        is_variant=False,
    ),
    DINOV2.variant("Dinov2Model", mlp_ratio=2, qkv_bias=False, image_size=16),
    CLIP,
    replace(
        CLIP.variant(text_config=TEXT | {"eos_token_id": 2, "hidden_act": "gelu"}),
        inputs=CLIP.inputs | {"attention_mask": LEFT_PADDED},
    ),
    replace(
        CLIP.variant("CLIPForImageClassification", num_labels=7),
        inputs={"pixel_values": SQUARES},
        output=lambda result: result.logits,
    ),
    TIMM,
    TIMM.variant("resnet26t"),
    TIMM.variant("resnet18d", num_classes=0),
    TIMM.variant("resnext50_32x4d", channels=[16, 16, 32, 32], drop_rate=0.5, drop_path_rate=0.1),
]
