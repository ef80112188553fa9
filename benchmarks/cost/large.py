"""Very large prompts: their time and memory must grow in step with their size, and spare other chats."""

import asyncio
import time
from pathlib import Path

from benchmarks.cost import contenders
from benchmarks.cost.overload import token_sources
from benchmarks.cost.traffic import CHAT, Corpus, cpu_s, encode
from tests.support.models import model_folder
from tests.support.stack import Picker, fetch, memory_mib, running_pods, until


async def run(report):
    await sizes(report)
    await beside_unbroken_text(report)


async def beside_unbroken_text(report, count=30):
    """Text with no spaces cannot be tokenized in steps, so it could keep both tokenizer threads for long."""
    corpus = Corpus()
    async with (
        contenders.fleet() as pods,
        contenders.started_picker(pods) as picker,
        contenders.through_envoy(picker) as server,
    ):
        chats = [corpus.messages(60_000) for _ in range(count)]
        homes = [(await fetch(server.url + CHAT, encode(chat))).pod for chat in chats]
        for mib in (15, 20):  # Past 16 MiB, text is not tokenized at all.
            body = encode([{"role": "user", "content": "a" * (mib << 20)}], model="absent")
            before = await token_sources(picker)
            unbroken = asyncio.gather(*(fetch(server.url + CHAT, body) for _ in range(2)))
            chats = [corpus.follow_up(chat) for chat in chats]
            pods_now = [(await fetch(server.url + CHAT, encode(chat))).pod for chat in chats]
            await unbroken
            report(
                f"60k chats beside two {mib} MiB words",
                f"{sum(map(str.__eq__, homes, pods_now))} of {count} kept their pods, of {len(set(homes))}; "
                f"tokens {dict(await token_sources(picker) - before)}",
            )


async def sizes(report):
    corpus = Corpus()
    for tokens in (250_000, 2_500_000):
        # The pod refuses this model unread, so nearly all of the time is Envoy's and the picker's.
        body = encode(corpus.messages(tokens), model="absent")
        async with running_pods(1) as pods, Picker("--tokenizer", model_folder(), pods=pods) as picker:
            await until(lambda picker=picker: "tokenizing locally" in picker.log)
            await asyncio.sleep(2)
            pid = picker.process.pid
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # forget the peak of loading the tokenizer
            resident, cpu, started = memory_mib(pid, "VmRSS"), cpu_s(pid), time.perf_counter()
            assert (await fetch(picker.url + CHAT, body)).pod == pods[0].address
            took_s = time.perf_counter() - started
            await asyncio.sleep(1)  # a thread that missed the deadline runs on, and is billed too
            exact = await picker.metric("kv_picker_token_source_total", source="local")
            report(
                f"a {len(body) / 1e6:.1f} MB prompt",
                f"{took_s * 1e3:.0f} ms, {'exact' if exact else 'by load'}; "
                f"CPU {(cpu_s(pid) - cpu) * 1e3:.0f} ms, "
                f"peak {memory_mib(pid, 'VmHWM') - resident:+.0f} MiB from {resident:.0f}",
            )
