"""A kernel's process as its actor sees it, with a socket in the keeper's place."""

import asyncio
import signal
import socket
import tempfile

from raykernels.node import protocol
from raykernels.node.process import Process


def test_a_word_to_a_keeper_that_has_left_does_not_lose_its_last_one():
    async def reason(template):
        process = Process(template.getsockname())
        await process._reach(None)
        with template.accept()[0] as keeper:
            protocol.send(keeper, protocol.Exited(-signal.SIGSEGV, ""))
        process.interrupt()
        return await process.exited

    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as template:
        template.bind(f"{folder}/socket")
        template.listen()
        assert "SIGSEGV" in asyncio.run(reason(template))
