"""A kernel's process as its actor sees it, with a socket in the nanny's place."""

import asyncio
import signal
import socket
import tempfile

from raykernels.node import protocol
from raykernels.node.supervisor.process import PrewarmedSlot, Process


def test_a_word_to_a_nanny_that_has_left_does_not_lose_its_last_one():
    async def reason(template):
        process = Process(template.getsockname())
        await process._reach(None)
        with template.accept()[0] as nanny:
            protocol.send(nanny, protocol.Exited(-signal.SIGSEGV, ""))
        process.interrupt()
        return await process.exited

    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as template:
        template.bind(f"{folder}/socket")
        template.listen()
        assert "SIGSEGV" in asyncio.run(reason(template))


def test_a_prewarmed_kernel_goes_only_to_a_kernel_of_its_template():
    """The order to stand by may arrive in the middle of a claim for a sandbox, or for another environment."""

    async def taken(wanted):
        (ahead := PrewarmedSlot()).fill("/no/such/template")
        return bool(ahead.take(wanted)), bool(ahead.take("/no/such/template"))

    found = [asyncio.run(taken(wanted)) for wanted in ("/no/such/template", "/another", None)]
    assert found == [(True, False), (False, False), (False, False)]
