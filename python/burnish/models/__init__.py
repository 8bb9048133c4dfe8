"""Pretrained models: loading and saving them, and generating text."""

import sys as _sys

from burnish._base import _namespaces
from burnish.models._families.bart import *
from burnish.models._families.bert import *
from burnish.models._families.clip import *
from burnish.models._families.dinov2 import *
from burnish.models._families.distilbert import *
from burnish.models._families.gemma3 import *
from burnish.models._families.gpt2 import *
from burnish.models._families.llama import *
from burnish.models._families.modernbert import *
from burnish.models._families.mpnet import *
from burnish.models._families.phi3 import *
from burnish.models._families.qwen3 import *
from burnish.models._families.qwen3_moe import *
from burnish.models._families.resnet import *
from burnish.models._families.roberta import *
from burnish.models._families.t5 import *
from burnish.models._families.timm_resnet import *
from burnish.models._families.vit import *
from burnish.models._families.whisper import *
from burnish.models._families.xlm_roberta import *
from burnish.models._generate import *
from burnish.models._jobs.answering import *
from burnish.models._jobs.classifying import *
from burnish.models._jobs.embedding import *
from burnish.models._jobs.tagging import *
from burnish.models._load import *
from burnish.models._peft import *
from burnish.models._replies import *
from burnish.models._save import *
from burnish.models._tokenizer import *
from burnish.models._transcribe import *

_namespaces.publish(globals())

# Stored pickles find these families' classes by such names.
for _name in ("bert", "gpt2", "llama", "resnet"):
    _sys.modules[f"{__name__}._{_name}"] = _sys.modules[f"{__name__}._families.{_name}"]
