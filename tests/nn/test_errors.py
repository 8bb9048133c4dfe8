"""A bad setting or input raises an error that names what was called, and says what was wrong."""

import pytest

import burnish as bn
from burnish import nn
from burnish.nn import functional as F
from burnish.nn import init

sdpa = F.scaled_dot_product_attention
SDPA = "scaled_dot_product_attention"


def x(*shape):
    return bn.ones(shape)


def ints(*shape):
    return bn.ones(shape, bn.int64)


def attend(*inputs, **options):
    return nn.MultiheadAttention(8, 2)(*(inputs or [x(5, 3, 8)] * 3), **options)


ARGUMENTS = [
    (lambda: F.instance_norm(x(2, 3, 4), use_input_stats=False), "instance_norm: expected both"),
    (lambda: nn.Linear(-1, 2), "Linear: in_features must be at least 0, got -1"),
    (lambda: nn.Conv2d(3, 4, 3, groups=2), "Conv2d: groups must divide"),
    (lambda: nn.Conv2d(3, 4, 3, stride=0), "Conv2d: stride"),
    (lambda: nn.Conv2d(3, 4, 3, padding="full"), "Conv2d: .*'full'"),
    (lambda: nn.Conv2d(3, 4, 3, 2, "same"), "Conv2d: .*stride of 1"),
    (lambda: nn.MaxPool2d(0), "MaxPool2d: kernel_size"),
    (lambda: nn.Dropout(1.5), r"Dropout: .*\[0, 1\], got 1.5"),
    (lambda: nn.Dropout(float("nan")), "Dropout: .*nan"),
    (lambda: nn.Sequential({"train": nn.ReLU()}), "Sequential: .*taken"),
    (lambda: nn.Conv1d(2, 2, 3, padding_mode="mirror"), "Conv1d: padding_mode .*'mirror'"),
    (lambda: nn.Conv3d(2, 2, (3, 3)), "Conv3d: kernel_size must be one int or three"),
    (lambda: nn.ConvTranspose2d(2, 2, 3, padding_mode="reflect"), "ConvTranspose2d: .*'zeros'"),
    (lambda: nn.ConvTranspose1d(2, 2, 3, output_padding=1)(x(2, 4)), "output_padding must be less"),
    (lambda: nn.AvgPool1d(2, stride=0), "AvgPool1d: stride"),
    (lambda: nn.AdaptiveAvgPool2d((1, 2, 3)), "AdaptiveAvgPool2d: output_size"),
    (lambda: nn.Upsample(2, mode="cubic"), "Upsample: mode .*'bicubic'.*got 'cubic'"),
    (lambda: F.interpolate(x(1, 1, 4)), "interpolate: .*got neither"),
    (lambda: F.interpolate(x(1, 1, 4), 2, 2.0), "interpolate: .*got both"),
    (lambda: F.interpolate(x(1, 1, 4), 2, align_corners=True), "interpolate: align_corners"),
    (lambda: F.interpolate(x(1, 1, 4), scale_factor=-1), "interpolate: scale_factor"),
    (lambda: F.pad(x(3), (1, 2, 3)), "pad: expected two amounts"),
    (lambda: F.pad(x(3), (1, 1), "reflect", 2.0), "pad: only mode 'constant'"),
    (lambda: nn.Embedding(4, 2, padding_idx=4), "Embedding: padding_idx .* 4 rows"),
    (lambda: F.one_hot([]), "one_hot: .*give num_classes"),
    (lambda: nn.BatchNorm1d(3, momentum=1.5), "BatchNorm1d: momentum"),
    (lambda: F.batch_norm(x(2, 3), None, None), "batch_norm: .*training=True"),
    (lambda: nn.LayerNorm(3, eps=-1), "LayerNorm: eps"),
    (lambda: nn.GroupNorm(3, 4), "GroupNorm: num_groups must divide the 4 channels"),
    (lambda: F.normalize(x(2, 3), p=0), "normalize: p must be positive"),
    (lambda: nn.GELU("fast"), "GELU: approximate .*'fast'"),
    (lambda: nn.Hardtanh(1, -1), "Hardtanh: min_val"),
    (lambda: F.softplus(x(2), beta=0), "softplus: beta"),
    (lambda: F.leaky_relu(x(2), float("nan")), "leaky_relu: negative_slope .*nan"),
    (lambda: nn.MultiheadAttention(8, 3), "MultiheadAttention: .*divide the 8 features, got 3"),
    (lambda: nn.TransformerEncoderLayer(8, 3), "TransformerEncoderLayer: .*divide the 8"),
    (lambda: nn.TransformerDecoderLayer(8, 2, activation="silu"), "Layer: activation .*'silu'"),
    (lambda: attend(x(5, 8), x(6, 8), x(6, 8), is_causal=True), "ambiguous .*give attn_mask"),
    (lambda: sdpa(x(2, 4), x(3, 4), x(3, 4), is_causal=True), f"{SDPA}: .*give q_offset"),
    (lambda: sdpa(x(2, 4), x(3, 4), x(3, 4), q_offset=1), f"{SDPA}: .*needs is_causal"),
    (lambda: sdpa(x(2, 4), x(3, 4), x(3, 4), dropout_p=2), f"{SDPA}: dropout_p"),
    (lambda: nn.RoPE(3), "RoPE: dims must be even"),
    (lambda: nn.LSTM(3, 4, proj_size=4), "LSTM: proj_size must be below hidden_size"),
    (lambda: nn.GRU(3, 4, proj_size=2), "GRU: proj_size must be 0"),
    (lambda: nn.GRU(3, 4, 0), "GRU: num_layers"),
    (lambda: nn.MSELoss(reduction="batchmean"), "MSELoss: reduction .*'batchmean'"),
    (lambda: F.nll_loss(x(2, 3), ints(2), reduction="max"), "nll_loss: reduction .*'max'"),
    (lambda: nn.HuberLoss(delta=0), "HuberLoss: delta must be positive"),
    (lambda: nn.CrossEntropyLoss(label_smoothing=2), "CrossEntropyLoss: label_smoothing"),
    (lambda: F.binary_cross_entropy([2.0], [1.0]), "binary_cross_entropy: .*for logits use"),
    (lambda: init.calculate_gain("gelu"), "calculate_gain: nonlinearity .*'gelu'"),
    (lambda: init.kaiming_normal_(x(2, 2), mode="fan"), "kaiming_normal_: mode .*'fan'"),
    (lambda: init.trunc_normal_(x(2), a=1, b=0), "trunc_normal_: .*a below b"),
    (lambda: init.normal_(x(2), std=-1), "normal_: std"),
    (lambda: init.uniform_(x(2), 1, 0), "uniform_: .*a .* b"),
]
SHAPES = [
    (lambda: nn.InstanceNorm2d(3)(x(2, 4, 5, 5)), r"InstanceNorm2d: .*or \(3, height, width\)"),
    (lambda: F.instance_norm(x(2, 3, 1)), "instance_norm: expected more than one value"),
    (lambda: F.cosine_similarity(x(2, 3), x(2, 4)), r"cosine_similarity: .*\(2, 4\)"),
    (lambda: nn.Linear(3, 2)(x(2, 4)), r"linear: .*\(2, 4\)"),
    (lambda: nn.Flatten()(x(3)), r"Flatten: .*\(3,\)"),
    (lambda: nn.Flatten(2, 1)(x(1, 2, 3)), "Flatten: axes 2 to 1"),
    (lambda: nn.Conv1d(2, 2, 3)(x(1, 3, 8)), r"conv1d: .*takes 2 input channels.*has 3"),
    (lambda: nn.Conv3d(2, 2, 3)(x(2, 8, 8)), r"conv3d: .*\(2, 8, 8\)"),
    (lambda: nn.Conv2d(2, 2, 3, 1, 1, padding_mode="reflect")(x(4)), r"conv2d: .*\(4,\)"),
    (lambda: nn.Conv1d(2, 2, 3, 1, 4, padding_mode="reflect")(x(2, 4)), "conv1d: .*at most 3"),
    (lambda: nn.ConvTranspose1d(2, 2, 3, 2)(x(2, 4), [20]), r"from \(9,\) to \(10,\)"),
    (lambda: nn.MaxPool3d(3)(x(1, 1, 2, 4, 4)), "max_pool3d"),
    (lambda: F.adaptive_avg_pool2d(x(1, 1, 0, 3), 1), r"adaptive_avg_pool2d: .*\(1, 1, 0, 3\)"),
    (lambda: F.interpolate(x(1, 1, 4), 2, mode="bilinear"), "interpolate: .*for 2 axes"),
    (lambda: F.interpolate(x(1, 1, 4), scale_factor=0.1), "interpolate: .*above 0"),
    (lambda: F.pad(x(3), (-2, -2)), "pad: cannot crop"),
    (lambda: nn.Unflatten(1, (5, -1))(x(2, 12)), r"Unflatten: .*\(2, 12\) into \(5, -1\)"),
    (lambda: nn.BatchNorm2d(3)(x(2, 8, 8, 3)), r"BatchNorm2d: .*\(batch, 3, height, width\)"),
    (lambda: nn.BatchNorm1d(3)(x(1, 3)), "more than one value .*eval"),
    (lambda: nn.LayerNorm(3)(x(3, 1)), r"layer_norm: .*ends in \(3,\), got \(3, 1\)"),
    (lambda: nn.RMSNorm((2, 3))(x(3)), r"rms_norm: .*ends in \(2, 3\)"),
    (lambda: F.layer_norm(x(2, 3), 3, x(1)), r"layer_norm: expected weight of shape \(3,\)"),
    (lambda: nn.GroupNorm(2, 4)(x(1, 6, 2)), r"GroupNorm: .*\(batch, 4, ..\).*\(1, 6, 2\)"),
    (lambda: nn.PReLU(3)(x(2, 4)), r"prelu: .*\(2, 4\).*\(3,\)"),
    (lambda: F.glu(x(2, 3)), "glu: expected an even size"),
    (lambda: F.swiglu(x(2, 3), x(3)), r"swiglu: .*\(2, 3\), got \(3,\)"),
    (lambda: F.dropout2d(x(2, 3)), "dropout2d: .*3 to 4 axes"),
    (lambda: attend(x(5, 3, 8), x(6, 2, 8), x(6, 2, 8)), r"MultiheadAttention: .*\(S, batch, 8\)"),
    (lambda: attend(attn_mask=x(1, 5)), r"attn_mask of shape \(5, 5\), got \(1, 5\)"),
    (lambda: attend(key_padding_mask=x(5, 3)), r"key_padding_mask of shape \(3, 5\)"),
    (lambda: sdpa(x(2, 4), x(3, 5), x(3, 4)), rf"{SDPA}: .*\(2, 4\), \(3, 5\) and \(3, 4\)"),
    (lambda: sdpa(x(2, 4), x(3, 4), x(3, 4), x(3, 2)), rf"{SDPA}: .*mask.*\(2, 3\).*\(3, 2\)"),
    (lambda: sdpa(x(2, 4), x(3, 4), x(3, 4), x(5, 2, 3)), rf"{SDPA}: .*mask.*\(5, 2, 3\)"),
    (lambda: sdpa(x(4, 2, 4), x(2, 3, 4), x(2, 3, 4)), f"{SDPA}: .*enable_gqa"),
    (lambda: sdpa(x(3, 2, 4), x(2, 3, 4), x(2, 3, 4), enable_gqa=True), f"{SDPA}: .*heads"),
    (lambda: sdpa(*[x(2, 3, 4)] * 3, kv_lengths=ints(3)), rf"{SDPA}: .*kv_lengths.*\(3,\)"),
    (lambda: F.rope(x(2, 3)), "rope: expected an even number of features"),
    (lambda: F.rope(x(2, 3, 4), ints(3)), r"rope: expected one offset.*\(3,\)"),
    (lambda: nn.LSTM(3, 4)(x(5, 2, 2)), r"LSTM: .*\(length, batch, 3\)"),
    (lambda: nn.GRU(3, 4)(x(5, 2, 3), x(1, 1, 4)), r"GRU: .*\(1, 2, 4\), got \(1, 1, 4\)"),
    (lambda: nn.LSTMCell(3, 4)(x(2, 3), (x(2, 4), x(4))), r"LSTMCell: .*state c of shape"),
    (lambda: F.nll_loss(x(2, 3), ints(2, 1)), r"nll_loss: .*\(2,\), got \(2, 1\)"),
    (lambda: F.nll_loss(x(2, 3), ints(2), x(2)), r"nll_loss: .*weight of shape \(3,\)"),
    (lambda: F.cross_entropy(x(2, 5, 3), ints(2, 5)), r"cross_entropy: .*\(2, 3\)"),
    (lambda: F.binary_cross_entropy(x(3), x(3), x(3, 1)), r"weight that broadcasts to \(3,\)"),
    (lambda: nn.BCEWithLogitsLoss(pos_weight=x(2))(x(3), x(3)), "pos_weight that broadcasts"),
    (lambda: init.xavier_uniform_(x(3)), "xavier_uniform_: .*at least 2 axes"),
    (lambda: init.eye_(x(2, 2, 2)), "eye_: .*2 axes"),
]
DTYPES = [
    (lambda: nn.Dropout()(ints(3)), "dropout: expected floats, got int64"),
    (lambda: nn.LSTM(3, 4, dtype=bn.int32), "LSTM: dtype must be a float type"),
    (lambda: nn.Embedding(4, 2)(x(3)), "embedding: expected integers as indices, got float32"),
    (lambda: nn.Embedding(4, 2)(x(3) > 0), "embedding: expected integers as indices, got bool"),
    (lambda: nn.Conv2d(1, 1, 1)(bn.ones((1, 2, 2), bn.uint8)), "conv2d: .*uint8.*astype"),
    (lambda: nn.LayerNorm(3)(ints(3)), "layer_norm: expected floats, got int64"),
    (lambda: nn.GRU(3, 4)(ints(5, 2, 3)), "GRU: expected floats, got int64"),
    (lambda: F.interpolate(ints(1, 1, 4), 2, mode="linear"), "interpolate: expected floats"),
    (lambda: F.mish(bn.ones(2, bn.complex64)), "mish: expected real numbers"),
    (lambda: F.gelu(bn.ones(2, bn.complex64)), "gelu: .*complex64"),
    (lambda: attend(key_padding_mask=ints(3, 5)), "MultiheadAttention: .*bools or floats"),
    (lambda: sdpa(x(2, 4), x(3, 4), x(3, 4), ints(2, 3)), f"{SDPA}: .*bools or floats"),
    (lambda: sdpa(x(2, 4), x(3, 4), x(3, 4).astype("float64")), f"{SDPA}: .*value.*float64"),
    (lambda: sdpa(x(2, 4), x(3, 4), x(3, 4), kv_lengths=1.5), f"{SDPA}: .*integer"),
    (lambda: F.rope(x(2, 4), 0.5), "rope: expected integers as offsets"),
    (lambda: F.nll_loss(x(2, 3), x(2)), "nll_loss: expected integers as class indices"),
    (lambda: F.cross_entropy(x(2, 3), x(2)), "cross_entropy: expected integer class indices"),
    (lambda: F.one_hot(x(2), 3), "one_hot: expected integers as class indices"),
    (lambda: init.normal_(ints(2)), "normal_: expected floats"),
]
CALLS = [
    (lambda: nn.Sequential(bn.tanh), "Sequential: expected a Module, got a function; use its"),
    (lambda: F.instance_norm(x(2, 1, 3), [0.0], [1.0]), "instance_norm: .*pass tensors"),
    (lambda: nn.Linear(2.0, 2), "Linear: in_features must be an int"),
    (lambda: nn.Sequential(nn.ReLU), "Sequential: .*call it"),
    (lambda: nn.Sequential([nn.ReLU()]), r"Sequential\(\*layers\)"),
    (lambda: nn.LSTM(3, 4)(x(5, 2, 3), x(1, 2, 4)), r"LSTM: the state must be a pair \(h, c\)"),
    (lambda: nn.GRU(3, 4)(x(5, 3), (x(1, 4), x(1, 4))), "GRU: the state must be h alone"),
    (lambda: F.batch_norm(x(2, 1), [0.0], [1.0], training=True), "pass tensors"),
    (lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer, 2), "call it to make a layer"),
    (lambda: init.zeros_([1.0]), "expected a tensor to assign to"),
]
TABLE = {
    bn.ArgumentError: ARGUMENTS,
    bn.ShapeError: SHAPES,
    bn.DTypeError: DTYPES,
    TypeError: CALLS,
    bn.DeviceError: [(lambda: nn.Linear(2, 2, device="cuda:99"), "cuda")],
    bn.IndexOutOfRange: [(lambda: nn.Sequential(nn.ReLU())[1], "Sequential: index 1")],
}


@pytest.mark.parametrize(
    ("error", "call", "text"),
    [pytest.param(error, *row, id=row[1]) for error, rows in TABLE.items() for row in rows],
)
def test_the_error(error, call, text):
    with pytest.raises(error, match=text):
        call()


def test_one_hot_cannot_count_traced_classes():
    with pytest.raises(bn.TraceError, match=r"one_hot: .*give num_classes"):
        bn.jit(F.one_hot)(ints(2))
