from ...pretrained.tiny import IMAGES
from ..row import Row

RESNET = Row(
    "ResNetForImageClassification",
    {"num_labels": 7},
    inputs={"pixel_values": IMAGES},
    lengths={"pixel_values": 2},
)
ROWS = [
    RESNET,
    RESNET.variant(downsample_in_bottleneck=True),
    RESNET.variant(layer_type="basic", embedding_size=16),
    RESNET.variant(layer_type="basic", downsample_in_first_stage=True),
]
