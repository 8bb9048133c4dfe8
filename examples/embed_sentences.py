"""Rank sentences by how near they are in meaning to a question.

    python examples/embed_sentences.py ["A QUESTION"]

Needs `burnish[models]`. The first run downloads 90 MB.
"""

import sys

import burnish as bn

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The last train leaves the station at midnight.",
    "Knead the dough, let it rise, and put it in a hot oven.",
    "Shares fell sharply after the bank raised interest rates.",
    "A kitten sleeps for most of the day.",
]


def main():
    question = sys.argv[1] if len(sys.argv) > 1 else "How do I bake bread?"
    vectors = bn.models.load(MODEL).embed([question, *SENTENCES])
    cosines = (vectors[1:] @ vectors[0]).tolist()
    for cosine, sentence in sorted(zip(cosines, SENTENCES, strict=True), reverse=True):
        print(f"{cosine:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
