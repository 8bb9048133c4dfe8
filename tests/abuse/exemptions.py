"""The spoiled calls that are not made, each with its reason."""

import re

# Patterns of "function slot=spoiler".
_PATTERNS = [
    # These ask for a great deal of work or memory, and rightly get it.
    r"fit epochs=2\*\*",
    r"(ViT|DINOv2|CLIP|T5|BART\w*|Whisper) \w+=\{",
    r"(GPT2|Llama|\w*BERTa?|MPNet|ResNet) \w+=\{",
    r"(Qwen3|Qwen3MoE|Gemma3|Phi3) \w+=\{",
    r"pad 0=bn.ones\(\(1,\) \* 32",
    r"while_loop [12]=",
    r"(sum|all|any|predict|Loader|RoPE\(\)|conv_transpose.d|[aA]daptive.*) \d=bn.broadcast_to",
    # The argument's own library refuses it.
    r"from_dlpack 0=np.array\(",
    r"Tensor.__array__ dtype=",
    # Python's own conversions to a float, a C integer or UTF-8 fail before Burnish is entered.
    r".* (ddof|correction|label_smoothing)=10\*\*400",
    r"Tensor.__dlpack__ (max_version|dl_device)=",
    r"(Tensor.__format__ 0|.* reduction)='.ud800'",
    # A flag that may also be None.
    r".* (copy|compile|align_corners|recompute_scale_factor|\w*is_causal)=np.ones",
]
_EXEMPT = re.compile("|".join(_PATTERNS))


def is_exempt(name, slot, value, spoiler):
    # A flag takes its argument's truth value, and NumPy refuses to give that of an array.
    is_flag = isinstance(value, bool) and spoiler.startswith("np.ones")
    return is_flag or _EXEMPT.match(f"{name} {slot}={spoiler}") is not None
