"""The peers' int8 files, made once by their own tools and kept in `build/bench`."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from jobs.texts import feeds, texts, without_telemetry

BENCH = Path(__file__).resolve().parents[1]
_INPUTS = ["input_ids", "attention_mask"]


def converted(kind: str, name: str) -> Path:
    """Return the folder of a model in one of `_CONVERTERS`. Another process's memory makes it."""
    folder = BENCH.parent / "build" / "bench" / f"{kind}-{name.replace('/', '--')}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (made := Path(scratch, "made")).mkdir()
            command = [sys.executable, "-m", "jobs.converted", kind, name, made]
            subprocess.run(command, cwd=BENCH, check=True, stdout=sys.stderr)
            made.rename(folder)
    return folder


def _onnx(name: str, folder: Path) -> None:
    import torch
    import transformers
    from transformers.models.bert.modeling_bert import BertSelfAttention

    # ONNX Runtime fuses attention only if it and its mask are spelled as in transformers 4.
    def attend(self: Any, x: Any, attention_mask: Any, **_: Any) -> Any:
        heads, width = self.num_attention_heads, self.attention_head_size
        q, k, v = (
            y.view(*y.shape[:-1], heads, width).permute(0, 2, 1, 3)
            for y in (self.query(x), self.key(x), self.value(x))
        )
        y = (q @ k.transpose(-1, -2) / width**0.5 + attention_mask).softmax(-1) @ v
        y = y.permute(0, 2, 1, 3)
        return y.reshape(*y.shape[:-2], heads * width), None

    BertSelfAttention.forward = attend

    class Features(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")

        def forward(self, ids: Any, mask: Any) -> Any:
            hidden = (1.0 - mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0
            x = self.model.embeddings(input_ids=ids)
            return self.model.encoder(x, attention_mask=hidden)[0]

    example = tuple(map(torch.tensor, feeds(name)(texts(2, 9)).values()))
    free = {key: {0: "batch", 1: "length"} for key in _INPUTS}
    options = {"input_names": _INPUTS, "dynamic_axes": free, "opset_version": 17, "dynamo": False}
    torch.onnx.export(Features().eval(), example, folder / "model.onnx", **options)


def _onnx_runtime(name: str, folder: Path) -> None:
    """Its fusions for transformers, and then its dynamic quantization."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    fused = optimize_model(str(converted("onnx", name) / "model.onnx"), "bert")
    print({op: count for op, count in fused.get_fused_operator_statistics().items() if count})
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(fused.model, folder / "model.onnx", per_channel=True, extra_options=options)


def _openvino(name: str, folder: Path) -> None:
    """NNCF's static quantization for transformers, which sentence-transformers uses too."""
    without_telemetry()
    import nncf
    import openvino as ov

    model, feed = ov.Core().read_model(converted("onnx", name) / "model.onnx"), feeds(name)
    examples = nncf.Dataset([feed([text]) for text in texts(64, 14)])
    small = nncf.quantize(model, examples, subset_size=64, model_type=nncf.ModelType.TRANSFORMER)
    ov.save_model(small, folder / "model.xml", compress_to_fp16=False)


def _ctranslate2(name: str, folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    converter = TransformersConverter(
        name, copy_files=["tokenizer.json", "preprocessor_config.json"]
    )
    converter.convert(str(folder), quantization="int8", force=True)


_CONVERTERS = {
    "onnx": _onnx,
    "onnxruntime": _onnx_runtime,
    "openvino": _openvino,
    "ctranslate2": _ctranslate2,
}

if __name__ == "__main__":
    # transformers would take `kernels.py` for the package of that name.
    sys.path.remove(str(BENCH))
    _CONVERTERS[sys.argv[1]](sys.argv[2], Path(sys.argv[3]))
