"""Against real vLLM servers. Opt in by naming them:

    VLLM_ENDPOINTS=127.0.0.2:8000,127.0.0.3:8000 .venv/bin/pytest -s tests/test_real_vllm.py

Start them with --enable-prompt-tokens-details, publishing to VLLM_EVENTS (tcp://127.0.0.1:5557).
"""

import asyncio
import os
import statistics
import time
import uuid

import pytest

from tests.support.models import SHARED
from tests.support.rig import blend
from tests.support.stack import Picker, fetch, until

ADDRESSES = list(filter(None, os.environ.get("VLLM_ENDPOINTS", "").split(",")))
EVENTS = os.environ.get("VLLM_EVENTS", "tcp://127.0.0.1:5557")
MANIFEST = SHARED / "upstream/kserve-kv-cache-routing.yaml"
CHAT = "/v1/chat/completions"
pytestmark = [
    pytest.mark.skipif(not ADDRESSES, reason="VLLM_ENDPOINTS names no servers"),
    pytest.mark.timeout(900),
]


def document(sentences=28):
    return f"Log {uuid.uuid4()}. " + " ".join(
        f"On day {n} the pilot counted {n * 7} lanterns." for n in range(sentences)
    )


async def started(source, tmp_path):
    flags = ["--config-file", MANIFEST] if MANIFEST.exists() else ["--config-text", blend()]
    # With no hub and no cache there is no local tokenizer, and the pods' /tokenize must serve.
    env = {"HF_HUB_OFFLINE": "0"} if source == "local" else {"HF_HOME": str(tmp_path)}
    picker = await Picker(
        *flags, "--gateway-reply-bodies", "--prepare-timeout=5s", pods=ADDRESSES, events=EVENTS, env=env
    ).start()
    model = (await fetch(f"{picker.url}/v1/models")).json["data"][0]["id"]

    async def ready():
        for address, status in (await picker.endpoints()).items():
            if status["last_sequence"] is None:  # its publisher reconnects in its own time
                await fetch(
                    f"http://{address}/v1/completions",
                    {"model": model, "prompt": document(5), "max_tokens": 1},
                )
                return False
        return (await picker.explain({"prompt": "a"}))["token_source"] == source

    await until(ready, 120)
    return picker, model


@pytest.fixture(params=["local", "engine"])
async def served(request, tmp_path):
    picker, model = await started(request.param, tmp_path)
    yield picker, model
    findings = await picker.findings()
    await picker.stop()
    assert findings == {}


async def send(picker, path, body):
    """Returns the reply, the explanation from just before it, the pod that served it, and its seconds."""
    await asyncio.sleep(0.5)  # for the last request's events
    explained, request_id, started_at = (
        await picker.explain(body, path),
        uuid.uuid4().hex,
        time.perf_counter(),
    )
    reply = await picker.post(body, path, {"x-request-id": request_id})
    seconds = time.perf_counter() - started_at
    assert reply.status == 200, reply.body
    return reply, explained, (await picker.get(f"/decisions/{request_id}"))["picked"], seconds


async def test_follow_ups_reach_their_holder_and_predictions_are_exact(served):
    picker, model = served
    chats, homes, seconds = [[{"role": "system", "content": document()}] for _ in range(6)], {}, [[], []]
    for turn in range(3):
        for number, messages in enumerate(chats):
            messages.append({"role": "user", "content": f"What happened on day {turn}?"})
            body = {"model": model, "messages": messages, "max_tokens": 1}
            reply, explained, pod, spent = await send(picker, CHAT, body)
            predicted = next(each for each in explained["endpoints"] if each["address"] == pod)
            assert homes.setdefault(number, pod) == pod
            assert predicted["cached_tokens"] == reply.cached_tokens and (reply.cached_tokens > 0) == (
                turn > 0
            )
            assert explained["prompt_tokens"] == reply.json["usage"]["prompt_tokens"]
            messages.append({"role": "assistant", "content": reply.json["choices"][0]["message"]["content"]})
            seconds[turn > 0].append(spent)
    cold, warm = map(statistics.median, seconds)
    print(f"\n{explained['prompt_tokens']} tokens: median {cold:.2f} s cold, {warm:.2f} s warm")


async def test_other_apis_are_tokenized_as_the_engine_does(served):
    picker, model = served
    turns = [
        {
            "role": "user",
            "content": [{"type": "text", "text": "Which day?"}, {"type": "text", "text": "Why?"}],
        }
    ]
    for path, body in [
        ("/v1/messages", {"system": document(8), "messages": turns, "max_tokens": 1}),
        (
            "/v1/responses",
            {"instructions": document(8), "input": "Which day?", "max_output_tokens": 1, "store": False},
        ),
        ("/v1/completions", {"prompt": [document(8), document(9)], "max_tokens": 1}),
        (
            CHAT,
            {
                "messages": [{"role": "developer", "content": document(8)}, *turns],
                "max_tokens": 1,
                "cache_salt": "s",
            },
        ),
    ]:
        reply, explained, pod, _ = await send(picker, path, {"model": model, **body})
        usage = reply.json["usage"]
        counted = usage.get("prompt_tokens") or sum(
            n or 0 for k, n in usage.items() if k.endswith("input_tokens")
        )
        assert explained["prompt_tokens"] == counted, path
        await asyncio.sleep(2.2)  # past speculativeTTL, so that only the engine's events can show a hit
        assert (await picker.cached({"model": model, **body}, path))[pod] >= 64, path
