"""The shipped Envoy config, run by real Envoy."""

import asyncio
import contextlib
import random
import socket

import aiohttp
from aiohttp import web

from picker.extproc.messages import ROUTING_HEADERS
from picker.server.envoy import connection_manager
from tests.support import faults
from tests.support.stack import Picker, completion, envoy_for, fetch, free_port, gateway, pool, running_pods

DUPLEX = "FULL_DUPLEX_STREAMED"


async def test_no_client_names_an_address_to_dial_while_the_picker_is_down():
    tap = faults.Tap()
    innocent = {"x-llm-d-inference-objective", "x-data-parallel-rank", "x-callback-url"}
    async with (
        running_pods(2, tap.middlewares) as (pod, outsider),
        gateway(free_port(), fallback=[pod.address]) as url,
    ):
        forged = [*ROUTING_HEADERS, "X-LLM-D-Prefiller-Host-Port", "x-llm-d-later-host-port"]
        headers = dict.fromkeys(forged, outsider.address) | dict.fromkeys(innocent, "0")
        assert (await fetch(f"{url}/v1/completions", completion("a"), headers)).pod == pod.address
    ((_, received, _),) = tap.seen
    assert outsider.address not in received.values()
    assert all(name in received for name in innocent)


async def test_a_body_of_unknown_length_arrives_unchanged_if_the_picker_dies_during_its_upload():
    async with (
        running_pods(1) as (pod,),
        Picker(pods=[pod], gateway=False) as picker,
        gateway(picker.grpc_port, fallback=[pod.address]) as url,
    ):

        async def pieces():
            yield b'{"model": "demo-model", '
            await asyncio.sleep(0.2)
            picker.process.kill()
            await picker.process.wait()
            yield b'"max_tokens": 1, "prompt": "a"}'

        reply = await fetch(f"{url}/v1/completions", pieces())
    assert (reply.status, reply.pod) == (200, pod.address)


async def test_with_the_picker_down_a_failed_request_is_tried_on_another_pod():
    tap = faults.Tap()
    async with running_pods(2, tap.middlewares) as (good, bad):
        tap.replace("/v1/completions", faults.answer(status=503), bad)
        fallback = [good.address, bad.address, f"127.0.0.1:{free_port()}"]
        async with gateway(free_port(), fallback=fallback) as url:
            replies = await asyncio.gather(
                *(fetch(f"{url}/v1/completions", completion("a")) for _ in range(30))
            )
    assert {(reply.status, reply.pod) for reply in replies} == {(200, good.address)}
    assert bad.address in {address for address, *_ in tap.seen}


async def test_websocket_frames_pass_unchanged():
    async def echo(request, _):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_str("session.created")
        async for frame in socket:
            await socket.send_bytes(frame.data)
        return socket

    def as_other_gateways(config):
        """They run an upgrade through the same filter, in the same modes, as any request."""
        del connection_manager(config)["upgrade_configs"][0]["filters"]

    async def talk(url):
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{url}/v1/realtime") as socket:
            assert await socket.receive_str(timeout=20) == "session.created"
            for frame in (b"\0\xff", b'"usage":{', random.Random(0).randbytes(300_000)):
                await socket.send_bytes(frame)
                assert await socket.receive_bytes(timeout=20) == frame

    tap = faults.Tap()
    tap.replace("/v1/realtime", echo)
    async with pool(gateway=False, middlewares=tap.middlewares) as (picker, pods):
        for modes, edit in [((), None), ((DUPLEX, DUPLEX), None), ((DUPLEX, DUPLEX), as_other_gateways)]:
            async with gateway(
                picker.grpc_port, *modes, edit=edit
            ) as url:  # no fallback, so the picker picks
                await talk(url)
        async with gateway(free_port(), fallback=[pods[0].address]) as url:
            await talk(url)
        await picker.idle()


async def test_envoy_reads_little_of_a_full_duplex_body_ahead_of_the_picker():
    with socket.create_server(("127.0.0.1", 0)) as stalled_picker:
        async with envoy_for(stalled_picker.getsockname()[1], DUPLEX) as (url, _):
            _, writer = await asyncio.open_connection(*url.removeprefix("http://").split(":"))
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
            writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: 60000000\r\n\r\n")
            taken_mib = 0
            with contextlib.suppress(TimeoutError):
                while taken_mib < 50:
                    writer.write(bytes(1 << 20))
                    await asyncio.wait_for(writer.drain(), 1)
                    taken_mib += 1
            writer.transport.abort()
    assert taken_mib < 10  # The kernel's buffers take a few. With Envoy's default window it is over 16.
