"""What `.ci/check-installs` runs in each clean environment: `main`, an extra's name, or `all`.

It imports nothing but Burnish and NumPy. With `main`, each extra's feature has to be missing.
"""

import json
import os
import platform
import subprocess
import sys
import tempfile
import urllib.request
import wave
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import burnish as bn
from burnish import nn, optim

COMMAND = Path(sys.executable).with_name("burnish")
X = np.random.default_rng(0).standard_normal((256, 4), np.float32)
Y = (X[:, 0] > X[:, 1]).astype(np.int64)
# Python ends the thread by unwinding it, through the core, when it next asks for the GIL.
EXIT_BESIDE_A_DAEMON = """
import sys, threading, time, burnish as bn
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)
def work(x=bn.ones((512, 512))):
    while True:
        (x @ x).sum().item()
threading.Thread(target=work, daemon=True).start()
sys.modules["slow"] = Slow()
time.sleep(0.3)
"""


def fit(**options):
    bn.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
    options |= {"loss": "cross_entropy", "optimizer": optim.Adam(model, lr=0.02), "verbose": False}
    return model, bn.train.fit(model, (X, Y), epochs=10, **options)


def main():
    model, _ = fit(checkpoint="run")
    bn.save("model.safetensors", model)
    model.load_state_dict(bn.load("model.safetensors"))
    bn.export(model, X[:2], "model.burnish")
    assert (bn.load_program("model.burnish")(X).numpy().argmax(1) == Y).mean() > 0.95
    with bn.serve.Batcher(model) as batcher:
        np.testing.assert_allclose(batcher.submit(X[0]).result(), model(X)[0], atol=1e-5)
    for words in (["info"], ["smoke-test"], ["inspect", "model.burnish"]):
        subprocess.run([COMMAND, *words], check=True, stdout=subprocess.DEVNULL)
    subprocess.run([sys.executable, "-c", EXIT_BESIDE_A_DAEMON], check=True)


def audio():
    sizes = {"vocab_size": 9, "d_model": 12, "encoder_layers": 1, "decoder_layers": 1}
    spectrograms = bn.models.Whisper(sizes).log_mel(np.zeros(44100), sample_rate=44100)
    assert spectrograms.shape == (1, 80, 3000)


def bfloat16():
    assert bn.asarray([1.5], bn.bfloat16).numpy().dtype.name == "bfloat16"


def distributed():
    bn.distributed.init()
    assert bn.distributed.all_reduce(bn.ones(2), "sum").tolist() == [1, 1]


def images():
    config = {"architecture": "resnet18", "model_args": {"layers": [1], "channels": [8]}}
    assert bn.models.TimmResNet(config).embed(np.zeros((30, 40, 3), np.uint8)).shape == (8,)


def models():
    model = bn.models.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in model.generate(question, max_new_tokens=12)
    answer = model.generate(question, schema={"enum": ["Paris", "Rome"]}, max_new_tokens=12)
    assert json.loads(answer) in ("Paris", "Rome")


def onnx():
    bn.export(nn.Linear(4, 2), X, "model.onnx")
    assert b"weight" in Path("model.onnx").read_bytes()


def plot():
    fit()[1].plot("history.png")
    assert Path("history.png").read_bytes().startswith(b"\x89PNG")


@contextmanager
def serving(model):
    """Gives a function that posts to the model's server, and returns the answer."""
    command = [COMMAND, "serve", model, "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:

        def post(route, body, kind="application/json"):
            request = urllib.request.Request(address + route, body, {"Content-Type": kind})
            with urllib.request.urlopen(request, timeout=120) as reply:
                return json.load(reply)

        try:
            line = next(
                line for line in server.stdout if "pip install" in line or "Serving" in line
            )
            if "pip install" in line:
                raise bn.MissingExtra("serve", line)
            address = line.split()[-1]
            yield post
        finally:
            server.terminate()


def serve():
    bn.export(bn.negative, X, "minus.burnish", input_names=["x"])
    x = {"name": "x", "shape": [1, 4], "datatype": "FP32", "data": [1, 2, 3, 4]}
    with serving("minus.burnish") as post:
        answer = post("/v2/models/minus/infer", json.dumps({"inputs": [x]}).encode())
    assert answer["outputs"][0]["data"] == [-1, -2, -3, -4]


def upload():
    """It takes three extras at once."""
    with wave.open("quiet.wav", "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(bytes(32000))
    part = b"--part\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n"
    body = part % (b'"model"', b"openai/whisper-tiny")
    body += part % (b'"file"; filename="quiet.wav"', Path("quiet.wav").read_bytes())
    with serving("openai/whisper-tiny") as post:
        form = body + b"--part--\r\n", "multipart/form-data; boundary=part"
        assert "text" in post("/v1/audio/transcriptions", *form)


def tensorboard():
    fit(callbacks=[bn.train.TensorBoardLog("logs")])
    assert os.listdir("logs")


EXTRAS = {
    audio: "av",
    bfloat16: "ml_dtypes",
    distributed: "mpi4py",
    images: "pillow",
    models: "huggingface_hub",
    onnx: "onnx",
    plot: "matplotlib",
    serve: "starlette",
    tensorboard: "tensorboard",
}


def run(job):
    main()
    for feature, package in EXTRAS.items():
        if job in (feature.__name__, "all"):
            feature()
        elif job == "main":
            try:
                feature()
            except bn.MissingExtra as error:
                assert package in str(error).split("pip install")[1], error
            else:
                raise AssertionError(f"{feature.__name__} works without {package}")
    if job == "all":
        upload()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        run(sys.argv[1])
    print(f"passed on Python {platform.python_version()} with NumPy {np.__version__}")
