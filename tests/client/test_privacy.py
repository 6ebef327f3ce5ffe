"""A key reaches only the server that it was named for, and a model's defaults do not change greedy answers."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from harness.client.http import Client, Endpoint
from harness.client.keys import api_key_for
from harness.engine.attach import attach
from tests.mock_server import event, mock_server

KEYS = ("KVHARNESS_API_KEY", "KVHARNESS_AGAINST_KEY", "OPENAI_API_KEY", "VLLM_API_KEY")


def recording(seen):
    def respond(body, headers):
        seen.append((body, headers.get("Authorization")))
        return [event("a", "stop")]

    return respond


async def complete(url, **options):
    async with Client(Endpoint(url, "mock", "the-key")) as client:
        return await client.complete("x", 1, **options)


@pytest.mark.parametrize(
    ("url", "role", "receives"),
    [
        ("https://api.openai.com/v1", "tested", {"KVHARNESS_API_KEY", "OPENAI_API_KEY"}),
        ("http://api.openai.com", "tested", {"KVHARNESS_API_KEY"}),
        ("http://colleague.example:8000", "tested", {"KVHARNESS_API_KEY"}),
        ("http://127.0.0.1:8000", "tested", {"KVHARNESS_API_KEY", "VLLM_API_KEY"}),
        ("unix:/tmp/vllm.sock", "tested", {"KVHARNESS_API_KEY", "VLLM_API_KEY"}),
        ("http://127.0.0.1:8001", "against", {"KVHARNESS_AGAINST_KEY"}),
    ],
)
def test_each_variable_belongs_to_one_server(monkeypatch, url, role, receives):
    for name in (*KEYS, "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    for name in KEYS:
        with monkeypatch.context() as patch:
            patch.setenv(name, "secret")
            assert (api_key_for(url, role) == "secret") == (name in receives), name


def test_a_redirect_is_named_and_not_followed():
    seen = []

    async def redirected(target):
        async def redirect(_):
            raise web.HTTPTemporaryRedirect(f"{target}/v1/completions")

        app = web.Application()
        app.router.add_post("/v1/completions", redirect)
        async with TestServer(app, host="127.0.0.1") as server:
            return await complete(str(server.make_url("")))

    with mock_server(recording(seen)) as target:
        assert f"redirects to {target}" in asyncio.run(redirected(target)).error
    assert seen == []


def test_a_proxy_of_the_environment_sees_nothing(monkeypatch):
    at_proxy, at_server = [], []
    with (
        mock_server(recording(at_server)) as url,
        mock_server(recording(at_proxy), routes=(f"{url}/v1/completions",)) as proxy,
    ):
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        asyncio.run(complete(url))
    assert at_proxy == []
    assert at_server[0][1] == "Bearer the-key"


def test_the_repetition_penalty_is_off_unless_the_user_sets_one():
    seen = []
    with mock_server(recording(seen)) as url:
        asyncio.run(complete(url))
        asyncio.run(complete(url, fields={"repetition_penalty": 1.2}))
    assert [body["repetition_penalty"] for body, _ in seen] == [1, 1.2]


@pytest.mark.parametrize("knows_it", [True, False])
def test_another_server_is_sent_the_penalty_only_if_it_takes_it(knows_it):
    def respond(body, _):
        if "repetition_penalty" in body and not knows_it:
            return 400, "unknown field"
        return [event("a", "stop")]

    with mock_server(respond) as url:
        assert attach(url, None, None, False, 60).endpoint.takes_penalty == knows_it
