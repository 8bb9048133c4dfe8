"""Train a small transformer to write like Python's manual, one character at a time.

    python examples/char_transformer.py [--epochs N] [--checkpoint FOLDER]

With a checkpoint, stop it at any time and run the same command to carry on. The text is the part
of the language reference that ships with Python for `help()`, by the Python Software Foundation.
"""

import argparse
import re
from pydoc_data.topics import topics

import numpy as np

import burnish as bn
from burnish import nn, optim

CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 32, 64, 4, 2, 32


class Transformer(nn.Module):
    def __init__(self, vocabulary):
        self.characters = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = [
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 2 * WIDTH, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        ]
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, tokens):
        x = self.characters(tokens) + self.positions.weight[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x, is_causal=True)
        return self.head(self.norm(x))


def load_text():
    """Return the alphabet, and the text as positions in it."""
    # Topics repeat each other's paragraphs, which would leak into the held-out text.
    paragraphs = dict.fromkeys(p for topic in topics.values() for p in topic.split("\n\n"))
    text = re.sub(r"\s+", " ", " ".join(paragraphs)).encode("ascii", "ignore").decode()
    return np.unique(list(text), return_inverse=True)


def windows(tokens):
    """Cut the text into inputs, and targets that are one character ahead of them."""
    rows = tokens[: len(tokens) // (CONTEXT + 1) * (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    return rows[:, :-1], rows[:, 1:]


def write(model, start, length):
    """Return `length` more tokens after the `CONTEXT` in `start`."""

    @bn.jit
    def advance(window):
        token = bn.random.categorical(logits=model(window[None])[:, -1] / 0.7)
        return bn.concat([window[1:], token])

    model.eval()
    window, tokens = bn.asarray(start), []
    for _ in range(length):
        window = advance(window)
        tokens.append(window[-1].item())
    return tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--checkpoint", help="a folder to keep the run in")
    args = parser.parse_args()

    bn.random.seed(0)
    alphabet, tokens = load_text()
    train, held_out = bn.data.split(windows(tokens), (0.95, 0.05))
    loader = bn.data.Loader(train, BATCH, shuffle=True, drop_last=True)
    model = Transformer(len(alphabet))
    schedule = optim.cosine(1e-2, args.epochs * len(loader), warmup_steps=30)
    history = bn.train.fit(
        model,
        loader,
        loss="cross_entropy",
        optimizer=optim.AdamW(model, lr=schedule),
        epochs=args.epochs,
        validation=held_out,
        metrics=["accuracy"],
        clip_norm=1.0,
        checkpoint=args.checkpoint,
    )
    print(f"Held-out loss: {history['val_loss'][-1]:.3f} nats a character")
    start = held_out[0][0]
    print("".join(alphabet[start]) + "|" + "".join(alphabet[write(model, start, 200)]))


if __name__ == "__main__":
    main()
