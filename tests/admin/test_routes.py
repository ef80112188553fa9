import asyncio
import os
import re
import shutil

import pytest

from tests.support.rig import config_text
from tests.support.stack import completion, fetch, pool, run_cli, words

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


async def test_explain_shows_filters_scores_and_the_winner_and_reserves_nothing(tmp_path):
    profile = [
        {"pluginRef": "header-based-testing-filter"},
        {"pluginRef": "precise-prefix-cache-scorer", "weight": 3},
    ]
    config = config_text(
        *(each["pluginRef"] for each in profile), schedulingProfiles=[{"name": "p", "plugins": profile}]
    )
    async with pool(config=config) as (picker, pods):
        body, headers = (
            completion(words(65, "SECRET"), cache_salt="SECRET"),
            {"test-epp-endpoint-selection": pods[0].address},
        )
        for _ in range(2):
            assert (await picker.explain(body, headers=headers))["cached_tokens"] == 0
        await picker.post(body, headers=headers)
        await picker.post(body, headers={**headers, "x-request-id": "mine/1", "authorization": "SECRET"})

        explained = await picker.get("/decisions/mine%2F1")
        assert (explained["picked"], explained["prompt_tokens"], explained["token_source"]) == (
            pods[0].address,
            65,
            "engine",
        )
        winner, loser = explained["endpoints"]
        assert (winner["tiers"], winner["scores"], winner["total"]) == (
            {"gpu": 64},
            {"precise-prefix-cache-scorer": 1},
            3,
        )
        assert loser["eliminated_by"] == "header-based-testing-filter"

        table, code = await run_cli("explain", "mine/1", "--admin", picker.admin)
        assert code == 0 and re.search(rf"\* +{pods[0].address} +64 +gpu 64 +1.000 +3.000", table)
        assert (
            "precise-prefix-cache-scorer x3" in table and "filtered by header-based-testing-filter" in table
        )
        assert "rejected: 429" in (await run_cli("explain", '{"prompt": [1]}', "--admin", picker.admin))[0]
        assert await run_cli("explain", "gone", "--admin", picker.admin) == (
            "picker: no recent request has the id 'gone'\n",
            1,
        )
        assert "SECRET" not in f"{explained}{table}{picker.log}{await picker.metrics()}"


async def test_the_admin_port_refuses_foreign_hosts():
    async with pool(gateway=False) as (picker, _):
        hosts = {
            "localhost:1": 200,
            "127.0.0.1": 200,
            "[::1]:9": 200,
            "evil.example": 403,
            "127.0.0.1.evil.example:9": 403,
        }
        assert {
            host: (await fetch(f"{picker.admin}/status", headers={"host": host})).status for host in hosts
        } == hosts


@pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
async def test_the_status_page_in_a_browser(tmp_path):
    markup = "<img src=x onerror=alert(1)>"
    async with pool() as (picker, pods):
        for _ in range(2):
            await picker.post(
                completion(words(65, "SECRET"), model=markup),
                headers={"x-request-id": "<b>id</b>", "x-llm-d-model-name-rewrite": "demo-model"},
            )
        flags = [
            "--headless",
            "--disable-gpu",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-sync",
        ]
        flags += [
            "--disable-component-update",
            f"--user-data-dir={tmp_path}",
            *["--no-sandbox"] * (os.geteuid() == 0),
        ]
        command = [
            BROWSER,
            *flags,
            "--virtual-time-budget=2500",
            "--dump-dom",
            f"{picker.admin}/#%3Cb%3Eid%3C%2Fb%3E",
        ]
        browser = await asyncio.create_subprocess_exec(*command, stdout=-1, stderr=asyncio.subprocess.DEVNULL)
        page = (await browser.communicate())[0].decode().partition("<script>")[0]
    assert all(pod.address in page for pod in pods) and "<b>49%</b>Hit" in page
    assert "cost-scorer" in page and "64 gpu" in page  # the decision that the address names is open
    assert "&lt;img src=x" in page and "<img" not in page and "<b>id" not in page and "SECRET" not in page
