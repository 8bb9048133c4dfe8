"""Talk with a language model, which remembers the conversation. An empty line ends it.

    python examples/chat.py [MODEL]

MODEL is a name on the Hugging Face hub, a folder or a GGUF file. Needs `burnish[models]`. The first
run downloads 270 MB.
"""

import sys

import burnish as bn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def ask():
    try:
        return input("> ").strip()
    except EOFError:
        return ""


def main():
    model = bn.models.load(sys.argv[1] if len(sys.argv) > 1 else MODEL)
    messages = []
    while question := ask():
        messages.append({"role": "user", "content": question})
        answer = ""
        for piece in model.stream(messages):
            print(piece, end="", flush=True)
            answer += piece
        print()
        messages.append({"role": "assistant", "content": answer})


if __name__ == "__main__":
    main()
