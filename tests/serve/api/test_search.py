"""Embeddings and reranking, against sentence-transformers."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer import modules

import burnish as bn
from burnish.serve._openai import search
from models.jobs.test_embed import both, save
from models.jobs.texts import LONG, TEXTS, write
from models.pretrained.tiny import assert_close

from ..common import FOR_EVER, PATIENCE
from ..servers import until
from .common import Turnstile, assert_refused, post, refusal, serving


@pytest.fixture(scope="module")
def embedders(tmp_path_factory):
    options = {
        "prompts": {"query": "the cat: ", "passage": "sat "},
        "default_prompt_name": "passage",
    }
    return both(save(tmp_path_factory.mktemp("embedder"), modules.Pooling(32), **options))


def vectors(answer):
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return np.array([each.embedding for each in answer.data])


def test_embeddings(embedders):
    ours, theirs = embedders
    with serving(ours, max_batch_size=4) as server:
        # By default the package asks for base64.
        answer = server.lenient.embeddings.create(model="model", input=TEXTS)
        assert_close(vectors(answer), theirs.encode(TEXTS))
        tokens = theirs.tokenizer([f"sat {text}" for text in TEXTS]).input_ids
        assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(map(len, tokens))

        embed = partial(server.api.embeddings.create, model="model", encoding_format="float")
        short = theirs.encode(TEXTS[2:3], truncate_dim=5, normalize_embeddings=True)
        assert_close(vectors(embed(input=TEXTS[2], dimensions=5)), short)
        cut = embed(input=LONG, extra_body={"truncate": True, "prompt_name": "query"})
        assert_close(vectors(cut), theirs.encode([LONG], prompt_name="query"))
        with refusal("input[1] makes 93 tokens", code="context_length_exceeded", param="input"):
            embed(input=["a", LONG])
        with refusal("the model's 32", param="dimensions"):
            embed(input="a", dimensions=33)
        for given, text in [([[1]], "token ids"), ([], "from 1"), (["a"] * 101, "--max-rows")]:
            with refusal(text, param="input"):
                embed(input=given)
        with refusal("needs a language model"):
            server.api.completions.create(model="model", prompt="a")


def test_requests_share_a_batch_and_one_that_fails_fails_alone(embedders, monkeypatch):
    ours, theirs = embedders
    of_rows, sizes = search.of_rows, []

    def fussy(runner, outputs, recipe, rows, *rest):
        sizes.append(len(rows))
        if any(len(row.ids) == 43 for row in rows):
            raise bn.ArgumentError("embed", "not that one")
        return of_rows(runner, outputs, recipe, rows, *rest)

    monkeypatch.setattr(search, "of_rows", fussy)
    with serving(ours, max_wait_ms=FOR_EVER) as server, ThreadPoolExecutor(4) as pool:
        for last in (TEXTS[6:8], ["a", "a " * 40]):
            pairs = [TEXTS[:2], TEXTS[2:4], TEXTS[4:6], last]
            replies = list(pool.map(lambda x: post(server, "embeddings", {"input": x}), pairs))
            got = [x["embedding"] for reply in replies[:3] for x in reply.json()["data"]]
            assert_close(np.array(got), theirs.encode(TEXTS[:6]))
    assert_refused(replies[3], 400, "not that one")
    assert sizes == [8, 8, 2, 2, 2, 2]


def test_a_long_request_takes_turns_and_stops_when_its_client_leaves(embedders, monkeypatch):
    monkeypatch.setattr(search, "of_rows", batches := Turnstile(search.of_rows))
    with (
        serving(embedders[0], max_batch_size=2, max_queue_size=1) as server,
        server.connect() as long,
        ThreadPoolExecutor(1) as pool,
    ):
        long.request("POST", "/v1/embeddings", json.dumps({"input": ["a"] * 20}))
        until(lambda: batches.reached == 1)
        short = pool.submit(post, server, "embeddings", {"input": ["b", "c"]})
        server.await_queued(1)
        assert_refused(post(server, "embeddings", {"input": "d"}), 503, "queue is full")
        batches.allow(2)
        assert short.result(PATIENCE).status == 200
        until(lambda: batches.reached == 3)
        long.close()
        until(lambda: ("burnish_requests_total", "499") in server.metrics())
        batches.allow()
    assert batches.calls == 3


def test_reranking(tmp_path):
    write(tmp_path, "BertForSequenceClassification", {"model_max_length": 21}, num_labels=1)
    theirs = CrossEncoder(str(tmp_path), device="cpu")
    with serving(bn.models.load(tmp_path)) as server, ThreadPoolExecutor(3) as pool:

        def rerank(query, **fields):
            return post(server, "rerank", {"query": query, "documents": TEXTS} | fields)

        queries = ["the cat", "sat", LONG]
        for query, reply in zip(queries, pool.map(rerank, queries), strict=True):
            results, expected = reply.json()["results"], theirs.rank(query, TEXTS)
            assert [x["index"] for x in results] == [x["corpus_id"] for x in expected]
            assert all(x["document"] == {"text": TEXTS[x["index"]]} for x in results)
            scores = np.array([x["relevance_score"] for x in results])
            assert_close(scores, [x["score"] for x in expected])

        fields = {"documents": [{"text": text} for text in TEXTS], "return_documents": False}
        (got,) = rerank("sat", top_n=1, raw_scores=True, **fields).json()["results"]
        best = theirs.rank("sat", TEXTS, activation_fn=torch.nn.Identity())[0]
        score = pytest.approx(best["score"], abs=1e-5)
        assert got == {"index": best["corpus_id"], "relevance_score": score}
        assert_refused(rerank(LONG, truncate=False), 400, "the model takes 21", "documents")
        assert_refused(rerank("a", documents=[{"image": "x"}]), 400, "documents[0]", "documents")
        assert_refused(rerank(None), 400, "query to be a string", "query")
