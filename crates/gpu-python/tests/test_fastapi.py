"""examples/python/serve.py on uvicorn, asked over loopback."""

import asyncio
import socket
import threading
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import torch
import uvicorn
from folders import EXAMPLES
from minilm import make_texts

from gpu_headroom import Batcher

MOST_TOKENS = 200


@pytest.fixture(scope="module")
def service():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        import serve

    listener = socket.create_server(("127.0.0.1", 0), backlog=256)
    server = uvicorn.Server(uvicorn.Config(serve.app, log_config=None))
    thread = threading.Thread(target=server.run, args=[[listener]])
    thread.start()
    yield SimpleNamespace(module=serve, url=f"http://127.0.0.1:{listener.getsockname()[1]}")
    server.should_exit = True
    thread.join()


def client_of(service):
    return httpx.AsyncClient(base_url=service.url, timeout=300, trust_env=False)


def post(client, text):
    return asyncio.ensure_future(client.post("/embed", json={"text": text}))


def test_requests_share_batches_and_one_that_never_fits_fails_alone(service, monkeypatch):
    model, batcher = service.module.model, service.module.batcher
    texts = [text[:40] for text in make_texts(60)]
    expected = model.encode(texts)
    sizes, arrived, all_arrived, submit = [], [], threading.Event(), batcher.submit

    def small_card(_, inputs):
        assert all_arrived.wait(300)
        if inputs[0].numel() > MOST_TOKENS:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        sizes.append(len(inputs[0]))

    async def counted(text):
        arrived.append(text)
        if len(arrived) > len(texts):
            all_arrived.set()
        return await submit(text)

    async def ask():
        async with client_of(service) as client:
            sent = [*texts[:30], "stone " * (MOST_TOKENS + 1), *texts[30:], ""]
            return await asyncio.gather(*(post(client, text) for text in sent))

    monkeypatch.setattr(batcher, "submit", counted)
    with model[0].auto_model.get_input_embeddings().register_forward_pre_hook(small_card):
        answers = asyncio.run(ask())
    assert (answers.pop().status_code, answers.pop(30).status_code) == (422, 413)
    np.testing.assert_allclose([answer.json() for answer in answers], expected, atol=1e-5)
    assert len(sizes) < len(texts) / 2


def test_a_full_queue_is_refused_while_the_model_is_busy(service, monkeypatch):
    go_on = threading.Event()

    async def ask():
        async with client_of(service) as client:
            requests = [post(client, "text") for _ in range(4)]
            refused = await next(asyncio.as_completed(requests))
            go_on.set()
            return refused, await asyncio.gather(*requests)

    with Batcher(lambda texts: go_on.wait(300) and [[0.0]] * len(texts), queue_limit=3) as slow:
        monkeypatch.setattr(service.module, "batcher", slow)
        refused, answers = asyncio.run(ask())
    assert refused.status_code == 503
    assert sorted(answer.status_code for answer in answers) == [200, 200, 200, 503]
