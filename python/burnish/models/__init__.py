"""Pretrained models: loading and saving them, and generating text."""

from burnish.models._bert import BERT
from burnish.models._generate import generate, stream
from burnish.models._gpt2 import GPT2
from burnish.models._llama import Llama
from burnish.models._load import load
from burnish.models._peft import load_adapter, save_adapter
from burnish.models._resnet import ResNet
from burnish.models._save import save
from burnish.models._tokenizer import Tokenizer

__all__ = [
    "BERT",
    "GPT2",
    "Llama",
    "ResNet",
    "Tokenizer",
    "generate",
    "load",
    "load_adapter",
    "save",
    "save_adapter",
    "stream",
]
