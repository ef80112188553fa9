"""python -m benchmarks.cost [PART]... Linux only: it reads other processes' CPU clocks."""

import argparse
import asyncio
import subprocess
import sys

from benchmarks.cost import index, large, pods, requests
from tests.support.models import ROOT

RIVAL, RIVAL_HOME = "vllm-router==0.1.17", ROOT / ".rival"


def report(name, result):
    print(f"{name:44} {result}", flush=True)


def install_rival():
    program = RIVAL_HOME / "bin/vllm-router"
    if not program.exists():
        subprocess.run([sys.executable, "-m", "venv", RIVAL_HOME], check=True)
        subprocess.run([RIVAL_HOME / "bin/pip", "install", "--quiet", RIVAL], check=True)
    return program


def main():
    parts = {
        "requests": lambda: asyncio.run(requests.run(report, None if args.no_rival else install_rival())),
        "large": lambda: asyncio.run(large.run(report)),
        "ingest": lambda: asyncio.run(pods.ingest(report)),
        "scraping": lambda: asyncio.run(pods.scraping(report)),
        "scheduling": lambda: index.scheduling(report),
        "index": lambda: index.large_index(report),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; default: all")
    parser.add_argument("--no-rival", action="store_true", help=f"do not install and run {RIVAL}")
    args = parser.parse_args()
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    if len(args.parts) == 1:
        parts[args.parts[0]]()
        return
    for name in args.parts or parts:  # each in a fresh process, so that none inherits another's heap
        subprocess.run(
            [sys.executable, "-m", "benchmarks.cost", name, *["--no-rival"] * args.no_rival], check=True
        )


main()
