"""Pretrained models: loading and saving them, and generating text."""

from burnish._base import _namespaces
from burnish.models._bert import *
from burnish.models._generate import *
from burnish.models._gpt2 import *
from burnish.models._llama import *
from burnish.models._load import *
from burnish.models._peft import *
from burnish.models._resnet import *
from burnish.models._save import *
from burnish.models._tokenizer import *

_namespaces.publish(globals())
