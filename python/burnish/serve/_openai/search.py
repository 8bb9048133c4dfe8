"""The routes for search: `/v1/embeddings`, and `/v1/rerank` as Cohere and Jina have it."""

import base64
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from burnish.models._jobs.classifying import one_score
from burnish.models._jobs.embedding import TEXT_OUTPUTS, of_rows
from burnish.models._jobs.recipe import EMBEDDER, RERANKER, recipe_of, unsupported_modules
from burnish.models._jobs.running import Part, Runner, gathered, on_host
from burnish.models._jobs.texts import Row, check_texts, encodings, row_of
from burnish.serve._app import Limits
from burnish.serve._json import dumps
from burnish.serve._openai.calls import OP, Call, new_id
from burnish.serve._openai.fields import TOO_LONG, Fields, check_characters, check_count
from burnish.serve._openai.jobs import Job
from burnish.serve._refusal import Refusal, quoted
from burnish.serve._scheduler import Scheduler

# LangChain sends the ids of OpenAI's own tokenizer, which would mean other words to this model.
_NO_IDS = (
    "this server does not implement input as token ids; send text, "
    "which in LangChain takes check_embedding_ctx_length=False"
)


class _Embedding(NamedTuple):
    rows: list[Row]
    prompt: str
    dimensions: int | None
    is_base64: bool


class _Ranking(NamedTuple):
    rows: list[Row]
    documents: list[str]
    top_n: int | None
    returns_documents: bool
    is_raw: bool


class Search:
    """Tokenizes each request apart, so that a bad one fails alone, and merges their rows."""

    def __init__(self, model: Any, scheduler: Scheduler, limits: Limits) -> None:
        self._model, self._scheduler, self._limits = model, scheduler, limits
        self._runner, functions = Runner(OP, model, None, verbose=False), model._job_functions()
        self._features = [output for output in TEXT_OUTPUTS if output in functions]
        self.embeds, self.reranks = bool(self._features), "text_logits" in functions

    async def embeddings(self, call: Call) -> None:
        self._scheduler.check_room()
        asked = await call.read(self._read_embedding)
        run = partial(self._embed, asked.prompt)
        vectors = await self._results(("embed", asked.prompt), run, asked.rows)
        call.exchange.charge(vectors.nbytes)
        if (size := asked.dimensions) is not None:
            if size > vectors.shape[1]:
                expected = f"dimensions to be from 1 to the model's {vectors.shape[1]}"
                raise Refusal(f"expected {expected}, got {size}", param="dimensions")
            vectors = vectors[:, :size]
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        about = {"object": "list", "model": call.model_name, "usage": _usage(asked.rows)}
        write = partial(_written, about, vectors, asked.is_base64)
        await call.answer(write() if len(vectors) == 1 else await call.offload(write))

    async def rerank(self, call: Call) -> None:
        self._scheduler.check_room()
        asked = await call.read(self._read_ranking)
        logits = await self._results("rerank", self._score, asked.rows)
        scores = logits if asked.is_raw else np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
        results = []
        for index in np.argsort(-logits, kind="stable")[: asked.top_n].tolist():
            results.append({"index": index, "relevance_score": scores[index].item()})
            if asked.returns_documents:
                results[-1]["document"] = {"text": asked.documents[index]}
        about = {"id": new_id("rerank"), "model": call.model_name, "usage": _usage(asked.rows)}
        await call.answer({**about, "results": results})

    def _read_embedding(self, fields: Fields) -> _Embedding:
        given = fields.take("input")
        texts = [given] if isinstance(given, str) else given
        if isinstance(texts, list) and texts and isinstance(texts[0], int | list):
            raise Refusal(_NO_IDS, param="input", code="unsupported_parameter")
        if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
            raise fields.wrong("input", "a string or a list of them", given)
        check_count("input", len(texts), self._limits.max_rows)
        is_base64 = fields.one_of("encoding_format", "float", "base64") == "base64"
        dimensions, cuts = fields.integer("dimensions", 1), fields.flag("truncate")
        recipe = recipe_of(OP, self._model, EMBEDDER)
        prompt = recipe.prompt(OP, None, fields.get("prompt_name", str))
        fields.finish()
        limit = recipe.limit(self._model)
        check_characters("input", max(map(len, texts)), limit)
        items = recipe.cased(self._model, [prompt + text for text in texts])
        return _Embedding(self._rows("input", items, limit, cuts), prompt, dimensions, is_base64)

    def _read_ranking(self, fields: Fields) -> _Ranking:
        query, given = fields.require("query", str), fields.require("documents", list)
        check_count("documents", len(given), self._limits.max_rows)
        documents = [_document(index, each) for index, each in enumerate(given)]
        top_n, cuts = fields.integer("top_n", 1), fields.flag("truncate", True)
        returns_documents, is_raw = fields.flag("return_documents", True), fields.flag("raw_scores")
        fields.finish()
        recipe = recipe_of(OP, self._model, RERANKER)
        if recipe.modules:
            raise unsupported_modules(OP, recipe.modules, "nothing after the model")
        limit = recipe.limit(self._model)
        check_characters("documents", max(map(len, documents)), limit)
        check_characters("query", len(query), limit)
        # The query is tokenized again with each document.
        if len(query) * len(documents) > self._limits.max_body_bytes:
            reason = f"the query is too long for {len(documents)} documents; shorten it"
            raise Refusal(reason, param="query", code=TOO_LONG)
        first, *seconds = recipe.cased(self._model, [recipe.default_prompt + query, *documents])
        rows = self._rows("documents", [(first, second) for second in seconds], limit, cuts)
        return _Ranking(rows, documents, top_n, returns_documents, is_raw)

    def _rows(self, name: str, items: Any, limit: int | None, cuts: bool) -> list[Row]:
        check_texts(OP, items, pairs=True)
        rows = []
        for index, found in enumerate(encodings(OP, self._model, items, offsets=False)):
            if not cuts and limit is not None and len(found) > limit:
                reason = f"{name}[{index}] makes {len(found)} tokens, and the model takes {limit}"
                remedy = 'split it, or send "truncate": true'
                raise Refusal(f"{reason}; {remedy}", param=name, code=TOO_LONG)
            rows.append(row_of(OP, self._model, index, found, limit, "split it"))
        return rows

    async def _results(
        self, kind: Hashable, run: Callable[[list[Row]], Any], rows: list[Row]
    ) -> np.ndarray:
        """Queue one batch of rows at a time, so that other requests get turns in between."""
        order = np.argsort([-len(row.ids) for row in rows], kind="stable")
        size, parts = self._limits.max_batch_size, []
        for first in range(0, len(rows), size):
            job = Job(kind, run, [rows[i] for i in order[first : first + size]])
            parts.append(await self._scheduler.submit(job, is_sequel=first > 0))
        results = np.concatenate(parts)[np.argsort(order)]
        if not np.isfinite(results).all():
            raise FloatingPointError("the model's result has NaN or infinite values")
        return results

    def _embed(self, prompt: str, rows: list[Row]) -> Any:
        recipe = recipe_of(OP, self._model, EMBEDDER)
        limit = recipe.limit(self._model)
        parts = of_rows(self._runner, self._features, recipe, rows, prompt, limit)
        return self._gathered(parts, rows)[:, : recipe.truncate_dim]

    def _score(self, rows: list[Row]) -> Any:
        return self._gathered(self._runner.texts("text_logits", rows, one_score), rows)

    def _gathered(self, parts: Iterable[Part], rows: list[Row]) -> Any:
        return on_host(gathered(parts, len(rows), self._runner.device))


def _document(index: int, given: object) -> str:
    text = given.get("text") if isinstance(given, dict) and len(given) == 1 else given
    if not isinstance(text, str):
        expected = f"documents[{index}] to be a string, or an object with only a text"
        raise Refusal(f"expected {expected}, got {quoted(given)}", param="documents")
    return text


def _usage(rows: list[Row]) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(len(row.ids) for row in rows))


def _written(about: dict[str, Any], vectors: np.ndarray, is_base64: bool) -> bytes:
    """Encode a row at a time, since the encoder holds the GIL until it returns."""
    rows = []
    for index, row in enumerate(vectors.astype("<f4")):
        embedding = base64.b64encode(row.tobytes()).decode() if is_base64 else row.tolist()
        rows.append(dumps({"object": "embedding", "index": index, "embedding": embedding}))
    return b'%b,"data":[%b]}' % (dumps(about)[:-1], b",".join(rows))
