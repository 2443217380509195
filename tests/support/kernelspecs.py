"""Using a kernelspec as a Jupyter client does."""

import contextlib

from click.testing import CliRunner
from jupyter_client.manager import KernelManager

from raykernels.cli import cli

WAYS = ["provisioner", "argv"]


def install(name, way, *options):
    done = CliRunner().invoke(cli, ["install", name, *options, *(["--no-provisioner"] if way == "argv" else [])])
    assert done.exit_code == 0, done.output
    return name


@contextlib.contextmanager
def running(manager, **options):
    manager = KernelManager(kernel_name=manager) if isinstance(manager, str) else manager
    manager.start_kernel(**options)
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(60)
        yield manager, client
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def messages_until_idle(client, request):
    messages = []
    while not messages or messages[-1]["content"].get("execution_state") != "idle":
        if (message := client.get_iopub_msg(timeout=90))["parent_header"].get("msg_id") == request:
            messages.append(message)
    return messages


def text_of(messages):
    contents = [message["content"] for message in messages if message["msg_type"] in ("stream", "error")]
    return "".join(c["text"] if "text" in c else f"{c['ename']}: {c['evalue']}" for c in contents)


def run(client, code):
    """What the cell printed or raised."""
    request = client.execute(code, stop_on_error=False)
    messages = messages_until_idle(client, request)
    while client.get_shell_msg(timeout=90)["parent_header"]["msg_id"] != request:
        pass
    return text_of(messages)
