"""A plain ipykernel on this machine, for what needs a real kernel and no cluster."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
from pathlib import Path

from jupyter_client.manager import KernelManager

from raykernels.node.inkernel.agent import REQUEST

TIMEOUT = 120


class LocalKernel:
    def __init__(self, folder: Path, setup: str = "", env: dict[str, str] | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._private = tempfile.TemporaryDirectory()
        self.manager = KernelManager(transport="ipc", ip=f"{self._private.name}/kernel")
        self.manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager.start_kernel(cwd=str(folder), env={**os.environ, "IPYTHONDIR": self._private.name, **(env or {})})
        self.client = self.manager.client()
        self.client.start_channels()
        # After a failed cell's reply, ipykernel goes on aborting requests for a moment.
        self.client.execute = functools.partial(self.client.execute, stop_on_error=False)
        self.client.wait_for_ready(TIMEOUT)
        self.run(setup, silent=True)

    def execute(self, code: str, **options) -> tuple[dict, list[dict]]:
        """The reply's content, and the cell's iopub messages."""
        messages: list[dict] = []
        options = {"output_hook": messages.append, "stop_on_error": False, **options}
        return self.client.execute_interactive(code, timeout=TIMEOUT, **options)["content"], messages

    def run(self, code: str, **options) -> str:
        """What a cell that must succeed printed or gave."""
        reply, messages = self.execute(code, **options)
        assert reply["status"] == "ok", "\n".join([text_of(messages), *reply["traceback"]])
        return text_of(messages)

    def request(self, op: str, **content) -> dict:
        message = self.client.session.msg(REQUEST, {"op": op, **content})
        self.client.shell_channel.send(message)
        while (reply := self.client.get_shell_msg(timeout=TIMEOUT))["parent_header"]["msg_id"] != message["msg_id"]:
            pass
        return reply["content"]

    def close(self) -> None:
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel(now=True)
        self._private.cleanup()


def with_agent(folder: Path, **env: str) -> contextlib.closing[LocalKernel]:
    """A kernel that answers raykernels' requests, and is closed at the end of a `with` block."""
    install = "__import__('raykernels.node.inkernel.agent').node.inkernel.agent.install(get_ipython().kernel)"
    return contextlib.closing(LocalKernel(folder, install, env))


def text_of(messages: list[dict]) -> str:
    contents = [message["content"] for message in messages if not message["msg_type"].startswith("comm")]
    return "".join(content.get("text") or content.get("data", {}).get("text/plain", "") for content in contents).strip()
