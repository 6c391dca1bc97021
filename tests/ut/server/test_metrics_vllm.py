"""Our series on /metrics, which is set up as vLLM does it, before a made-up engine."""

import asyncio
import json
from types import SimpleNamespace

import httpx
import pytest
from fastapi import Depends, FastAPI, HTTPException
from prometheus_client import CollectorRegistry
from prometheus_fastapi_instrumentator import Instrumentator

from ascend_patches.core import runtime
from ascend_patches.patching import audit, live, process
from ascend_patches.server import metrics

UP = 'ascend_patches_up{{engine="{}",rank="0"}} 1.0'


class Client:
    def __init__(self, engines=1):
        self.engine_ranks_managed = self.core_engines = list(range(engines))
        self.is_busy = False

    async def _call_utility_async(self, method, engine):
        if self.is_busy:
            await asyncio.Event().wait()
        return json.dumps([live.report_of(process.manager())])


@pytest.fixture
def serve(start):
    start()
    registry = CollectorRegistry(auto_describe=True)  # as the global one

    def serve(client, **options):
        app = FastAPI()
        app.state.engine_client = SimpleNamespace(engine_core=client)
        Instrumentator(registry=registry).expose(app, **options)
        return app

    return serve


def scrape(app, path="/metrics"):
    async def get():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            return await http.get(f"http://127.0.0.1{path}")

    return asyncio.run(get())


def test_several_api_servers_show_our_series_too(serve, monkeypatch, tmp_path):
    """Data parallelism starts several by default."""
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    assert UP.format(1) in scrape(serve(Client(engines=2))).text


def test_a_disagreement_between_ranks_is_counted(serve):
    runtime.count("mismatched", audit.RANKS)
    assert (
        'ascend_patches_disagreements_total{engine="0",rank="0"} 1.0'
        in scrape(serve(Client())).text
    )


def test_steps_that_are_left_to_the_release_and_rows_with_no_token_are_counted(serve):
    runtime.hand_back("v1_step", "override")
    runtime.count_empty_rows(3)
    text, where = scrape(serve(Client())).text, 'engine="0",patch="v1_step",rank="0"'
    assert f'ascend_patches_handed_back_total{{{where},reason="override"}} 1.0' in text
    assert 'ascend_patches_empty_rows_total{engine="0",rank="0"} 3.0' in text


def test_a_process_may_build_its_app_twice(serve):
    serve(Client())
    assert scrape(serve(Client())).text.count(UP.format(0)) == 1


@pytest.mark.parametrize("client", [None, object(), Client(engines=0)])
def test_a_client_that_we_cannot_ask_does_not_cost_vllm_its_own_metrics(serve, client):
    response = scrape(serve(client))
    assert (response.status_code, "ascend_patches_up{" in response.text) == (200, False)


def test_an_engine_that_is_scaled_away_loses_its_series(serve):
    app = serve(client := Client(engines=2))
    assert UP.format(1) in scrape(app).text
    client.core_engines.pop()
    assert 'engine="1"' not in scrape(app).text


def test_during_a_long_step_a_scrape_gets_the_reports_before(serve, mocker):
    mocker.patch.object(metrics, "_WAIT_SECONDS", 0.2)
    app = serve(client := Client())
    scrape(app)
    client.is_busy = True
    assert UP.format(0) in scrape(app).text


@pytest.mark.parametrize("path", ["/metrics", "/metrics/"])
def test_each_spelling_of_the_route_has_our_series_and_its_own_options(serve, path):
    def refuse():
        raise HTTPException(401)

    assert UP.format(0) in scrape(serve(Client()), path).text
    assert scrape(serve(Client(), dependencies=[Depends(refuse)]), path).status_code == 401
    assert scrape(serve(Client(), should_gzip=True), path).status_code == 200
