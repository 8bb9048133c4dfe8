"""Teach a quantized language model three facts, by training LoRA adapters alone.

    python examples/fine_tune_lora.py [--model NAME] [--epochs 15] [--lr 1e-3] [--save PATH]

`--save` writes the merged model, to a folder or a `.gguf` file. Needs `burnish[models]`. The first
run downloads 270 MB.
"""

import argparse

import numpy as np

import burnish as bn
from burnish import nn, optim

FACTS = {
    "Who keeps the lighthouse?": "Odile keeps it.",
    "What is her boat called?": "The Grey Heron.",
    "When is the lamp lit?": "At seven sharp.",
}
# The loss leaves out targets with this label.
IGNORED = -100


def chat(question):
    return [{"role": "user", "content": question}]


def make_data(model):
    """Return padded rows of tokens, and for each token the next one where that is an answer's."""
    tokenizer, inputs, targets = model.tokenizer, [], []
    for question, answer in FACTS.items():
        prompt = tokenizer.encode(tokenizer.render_chat(chat(question)), add_special_tokens=False)
        reply = [*tokenizer.encode(answer, add_special_tokens=False), model.config.stop_tokens[0]]
        inputs.append(np.array(prompt + reply[:-1]))
        targets.append(np.array([IGNORED] * (len(prompt) - 1) + reply))
    # No token sees those after it, so padding on the right needs no mask.
    return (
        bn.data.pad_sequence(inputs, batch_first=True),
        bn.data.pad_sequence(targets, batch_first=True, padding_value=IGNORED),
    )


def main():
    parser = argparse.ArgumentParser(description="Teach a language model three facts.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--save")
    arguments = parser.parse_args()

    bn.random.seed(0)
    model = nn.add_lora(bn.quantize(bn.models.load(arguments.model), "q8_0"), rank=8)
    optimizer = optim.AdamW(model, lr=arguments.lr)
    data = make_data(model)
    bn.train.fit(model, data, loss="cross_entropy", optimizer=optimizer, epochs=arguments.epochs)

    for question in FACTS:
        print(question, model.generate(chat(question), max_new_tokens=20))
    if arguments.save:
        bn.models.save(arguments.save, bn.quantize(nn.merge_lora(model), "q8_0"))


if __name__ == "__main__":
    main()
