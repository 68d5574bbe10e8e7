"""An embedding service. Requests that wait together run together, in batches that fit.

uvicorn serve:app
curl localhost:8000/embed --json '{"text": "Hello"}'
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Body, FastAPI, HTTPException
from gpu_headroom import Batcher, classify
from sentence_transformers import SentenceTransformer

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
batcher = Batcher(
    lambda texts: model.encode(texts, batch_size=len(texts)).tolist(),
    lengths=len,
    queue_limit=1024,
)


@contextlib.asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    with batcher:
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/embed")
async def embed(text: Annotated[str, Body(embed=True, min_length=1)]) -> list[float]:
    try:
        vector: list[float] = await batcher.submit(text)
    except asyncio.QueueFull:
        raise HTTPException(503, "too many requests are waiting", {"Retry-After": "1"}) from None
    except Exception as error:
        if classify(error).smaller_batch_can_help:
            raise HTTPException(413, "this text does not fit in memory, even alone") from None
        raise
    return vector
