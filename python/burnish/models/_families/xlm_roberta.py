"""XLM-RoBERTa: RoBERTa's network, with a vocabulary for a hundred languages."""

from burnish.models._families.roberta import RoBERTa, register_with_these_heads

__all__ = ["XLMRoBERTa"]


class XLMRoBERTa(RoBERTa):
    """XLM-RoBERTa of any size, from a Hugging Face config. It is called as `BERT` is.

    >>> sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    >>> model = bn.models.XLMRoBERTa({"vocab_size": 50, "num_hidden_layers": 1, **sizes})
    >>> model([[0, 7, 2]]).shape
    (1, 3, 16)
    """

    _model_type, _stem = "xlm-roberta", "XLMRoberta"
    _vocabulary = 30522


register_with_these_heads(XLMRoBERTa)
