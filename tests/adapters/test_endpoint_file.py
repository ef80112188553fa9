import asyncio
import json

import pytest

from picker.adapters.endpoint_file import parse_endpoints
from picker.core.documents import DocumentError
from tests.support.rig import config_text
from tests.support.stack import Picker, completion, running_pods, until

GOOD = """endpoints:
- name: a
  address: 10.0.0.1
  port: "8000"
  labels: {zone: 1}
- address: "::1"
  port: "81"
"""
AS_JSON = {
    "endpoints": [
        {"address": "10.0.0.1", "port": 8000, "labels": {"zone": "1"}},
        {"address": "[::1]", "port": 81},
    ]
}


@pytest.mark.parametrize(
    "content",
    [
        GOOD.encode(),
        GOOD.encode("utf-8-sig"),
        GOOD.encode("utf-16"),
        GOOD.replace("\n", "\r\n\r\n").encode(),
        GOOD.replace('"8000"', "8000").encode(),
        ("---\n" + GOOD.replace('- address: "::1"', '---\nendpoints:\n- address: "::1"') + "---\n").encode(),
        json.dumps(AS_JSON, indent="\t").encode(),
    ],
)
def test_the_way_a_file_was_saved_makes_no_difference(content):
    endpoints, warnings = parse_endpoints(content, "pods.yaml")
    assert [(e.address, e.labels) for e in endpoints] == [("10.0.0.1:8000", {"zone": "1"}), ("[::1]:81", {})]
    assert not warnings


def test_a_bad_entry_is_skipped_and_named():
    endpoints, warnings = parse_endpoints(
        (GOOD + "- {address: vllm.local, port: 1}\n- {address: 1.2.3.4}").encode(), "f"
    )
    assert len(endpoints) == 2
    assert "endpoints[2]: 'vllm.local' is not an IP address" in warnings[0] and "port" in warnings[1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "expected a list"), (b"endpoint: []", "did you mean 'endpoints'"), (b"{", "line 1")],
)
def test_a_bad_file_names_the_cause(content, cause):
    with pytest.raises(DocumentError, match=cause):
        parse_endpoints(content, "pods.yaml")


async def test_reloading_keeps_the_old_set_while_a_file_is_half_written(tmp_path):
    path = tmp_path / "pods.yaml"
    async with running_pods(2) as pods:
        one, two = (f"- address: 127.0.0.1\n  port: {pod.port}\n" for pod in pods)
        path.write_text("endpoints:\n" + one + two)
        config = config_text(("file-discovery", {"path": str(path), "watchFile": True}))
        async with Picker(config=config) as picker:
            for half in (
                "",
                "endpoints:\n",
                "endpoints:\n" + one + two[:21],
                "endpoints:\n" + one + two[:-3],
                "endpoints: [{",
            ):
                path.write_text(half)
                await asyncio.sleep(0.8)
                assert set(await picker.endpoints()) == {pod.address for pod in pods}, half
            path.write_text("endpoints:\n" + two)
            await until(lambda: f"-{pods[0].address}" in picker.log)
            assert {(await picker.post(completion("a"))).pod for _ in range(6)} == {pods[1].address}
