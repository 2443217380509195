"""The gateway, with stock Jupyter servers and plain clients in front and a real cluster behind."""

import http.client
import os
import re
import signal
import ssl
import sys

import certipy
import pytest
import requests
import websocket
from support import free_port, until
from users_support import Notebook, Server, gateway, shared_site, site, text_of  # noqa: F401

from raykernels.client.discovery import access, clusters
from raykernels.gateway import handlers
from raykernels.wire.checkpoints import ListCheckpoints

# ruff: noqa: F811

OUR_CLASS = "--ServerApp.kernel_websocket_connection_class=raykernels.gateway.WebsocketConnection"
IMAGE = "import ipywidgets; image = ipywidgets.Image(value=bytes(range(256)) * {}); print(image.model_id)"


@pytest.fixture(scope="module")
def front(shared_site, tmp_path_factory):
    with gateway(shared_site, tmp_path_factory.mktemp("gateway"), "--rate=1000", "--max-message=16Mi") as server:
        yield server.ready()


def jupyter(front, holder, folder, *options):
    port = free_port()
    command = [sys.executable, "-m", "jupyter_server", f"--port={port}", "--ip=127.0.0.1", "--allow-root", *options]
    command += [f"--gateway-url={front.url}", "--ServerApp.port_retries=0"]
    env = {"JUPYTER_TOKEN": "local", "JUPYTER_GATEWAY_AUTH_TOKEN": holder.token, "KERNEL_COLOUR": "red"}
    env["JUPYTER_NO_CONFIG"] = "1"  # without JupyterLab's extensions it starts sooner
    return Server(command, f"http://127.0.0.1:{port}", "api", folder / f"jupyter-{port}.log", env)


def start(server, token, **body):
    response = server.call("POST", "api/kernels", token, json=body)
    assert response.status_code == 201, response.text
    return response.json()["id"]


def test_a_stock_server_lists_the_profiles_and_uses_them(site, front, tmp_path):
    with jupyter(front, site.issue("ann", groups=("vision",)), tmp_path) as server:
        specs = server.ready().call("GET", "api/kernelspecs", "local").json()["kernelspecs"]
        assert list(specs) == ["small", "locked", "special"]
        assert specs["small"]["spec"]["display_name"].startswith("Small (Ray: CPU=0.25")
        session = {"path": "a.ipynb", "type": "notebook", "kernel": {"name": "special"}}
        kernel = server.call("POST", "api/sessions", "local", json=session).json()["kernel"]["id"]
        assert [info.resources["widget"] for info in site.kernels("ann")] == [1]
        with Notebook(server.url, kernel, "local") as notebook:
            assert notebook.run("import os, time; print(os.environ['KERNEL_COLOUR'])") == "red\n"

            cell = notebook.begin("print(input('name?'), flush=True)\nwhile True: time.sleep(0.01)")
            notebook.wait_for("input_request")
            notebook.send("input_reply", {"value": "Ann"}, "stdin")
            assert notebook.wait_for("stream")["content"]["text"].startswith("Ann")
            assert server.call("GET", "api/kernels", "local").json()[0]["execution_state"] == "busy"
            assert server.call("POST", f"api/kernels/{kernel}/interrupt", "local").status_code == 204
            assert "KeyboardInterrupt" in text_of(notebook.finish(cell))

            # Jupyter's own class would hang at the first binary frame.
            assert "raykernels.gateway.WebsocketConnection" in str(notebook.finish(notebook.begin(IMAGE.format(1))))
            assert server.call("POST", f"api/kernels/{kernel}/restart", "local").status_code == 200
            assert "NameError" in notebook.run("image")
    assert site.kernels("ann") == []


def test_our_class_carries_binary_widgets_and_rides_out_a_restart(site, front, tmp_path):
    with jupyter(front, site.issue("bea"), tmp_path, OUR_CLASS) as server:
        kernel = start(server.ready(), "local", name="small")
        for v1 in (False, True):
            with Notebook(server.url, kernel, "local", v1=v1) as notebook:
                messages = notebook.finish(notebook.begin(IMAGE.format(45_000)))  # above Jupyter's 10 MiB
                assert [bytes(range(256)) * 45_000] in [message["buffers"] for message in messages]
                update = {"method": "update", "state": {}, "buffer_paths": [["value"]]}
                notebook.send("comm_msg", {"comm_id": text_of(messages).strip(), "data": update}, buffers=[b"\xff\0"])
                assert notebook.run("print(bytes(image.value))") == "b'\\xff\\x00'\n"

        with Notebook(server.url, kernel, "local", v1=True) as notebook:
            pid = notebook.run("import os; print(os.getpid())")
            for number in (signal.SIGTERM, signal.SIGKILL):
                front.process.send_signal(number)
                assert front.process.wait() == (0 if number == signal.SIGTERM else -number)
                server.call("GET", "api")  # by now it has seen the gateway go
                sent_meanwhile = notebook.begin("print(os.getpid())")
                front.start()
                assert text_of(notebook.finish(sent_meanwhile)) == pid
        assert [model["id"] for model in server.call("GET", "api/kernels", "local").json()] == [kernel]
    assert site.kernels("bea") == []


def test_every_route_with_no_token_a_revoked_one_and_another_users(site, front):
    owner, other, revoked = site.issue("cy"), site.issue("dee"), site.issue("cy")
    session = front.call("POST", "api/sessions", owner.token, json={"path": "a.ipynb"}).json()
    kernel = session["kernel"]["id"]
    with Notebook(front.url, kernel, revoked.token) as notebook:
        assert notebook.run("x = 5; print(x)") == "5\n"
        site.revoke(revoked)
        notebook.wait_until_closed()

    private = [f"api/kernels/{kernel}{tail}" for tail in ("", "/restart", "/interrupt", "/channels")]
    private.append(f"api/sessions/{session['id']}")
    common = ["api", "api/kernelspecs", "api/kernelspecs/small", "api/kernels", "api/sessions"]
    common += ["api/raykernels/credential", "api/contents"]
    for pattern, kind in handlers.routes("/"):
        assert kind is handlers.Health or any(re.fullmatch(pattern, f"/{path}") for path in private + common), pattern
    for method in ("GET", "POST", "PATCH", "DELETE", "OPTIONS"):
        for path in private + common:
            for token in (None, revoked.token):
                assert front.call(method, path, token).status_code == 403, (method, path)
        for path in private if method != "OPTIONS" else ():
            assert front.call(method, path, other.token).status_code in (404, 405), (method, path)
    ours = clusters.find(site.address).access
    administrators = access.to_token(ours.relays, ours.keys, "cy")
    for token in (owner.token[:-30], "hub" * 10, site.issue(None).token, administrators):
        assert front.call("GET", private[0], token).status_code == 403
    for token, status in [("", 403), (revoked.token, 403), (other.token, 404)]:
        with pytest.raises(websocket.WebSocketBadStatusException, match=f"status {status}"):
            Notebook(front.url, kernel, token)
    borrowed = {"path": "b.ipynb", "kernel": {"id": kernel}}
    assert front.call("POST", "api/sessions", other.token, json=borrowed).status_code == 404
    assert [front.call("GET", path, other.token).json() for path in ("api/kernels", "api/sessions")] == [[], []]

    with Notebook(front.url, kernel, owner.token) as notebook:
        assert notebook.run("print(x)") == "5\n"


def test_a_start_that_names_nobody_or_somebody_else_is_the_authenticated_users(site, front):
    """EG#490"""
    eve, scratches = site.issue("eve"), set()
    theirs = access.from_token(eve.token)
    misleading = access.to_token(theirs.relays, theirs.keys, "victim")
    for token, env in [(misleading, {"KERNEL_USERNAME": "victim"}), (eve.token, {})]:
        with Notebook(front.url, start(front, token, name="python3", env=env), token) as notebook:
            scratches.add(notebook.run("import os; print(os.environ['KERNEL_USERNAME'], os.getcwd())"))
    assert scratches == {f"eve {info.scratch}\n" for info in site.kernels()} and len(scratches) == 1
    assert [info.namespace for info in site.kernels()] == ["eve", "eve"]
    third = front.call("POST", "api/kernels", eve.token, json={"env": {"KERNEL_USERNAME": "victim"}})
    assert third.status_code == 403 and "'eve' may run 2 kernels" in third.json()["message"]


def test_an_editors_session_from_start_to_end(site, front):
    token = site.issue("flo").token
    assert front.call("GET", f"api/kernelspecs?token={token}").json()["default"] == "small"
    asked = {"path": "a.ipynb", "name": "a", "type": "notebook", "kernel": {"name": "small"}}
    session = front.call("POST", "api/sessions", token, json=asked).json()
    kernel, path = session["kernel"]["id"], f"api/sessions/{session['id']}"
    assert front.call("POST", "api/sessions", token, json=asked).json()["id"] == session["id"]
    assert front.call("PATCH", path, token, json={"path": "b.ipynb"}).json()["kernel"]["id"] == kernel
    assert [each["path"] for each in front.call("GET", "api/sessions", token).json()] == ["b.ipynb"]

    def model():
        return front.call("GET", f"api/kernels/{kernel}", token).json()

    with Notebook(front.url, kernel, token, v1=True) as first:
        cell = first.begin("import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\nprint('unseen')")
        first.wait_for("execute_input")
    until(lambda: model()["connections"] == 0)
    os.mkdir(os.path.join(site.kernels("flo")[0].scratch, "go"))
    until(lambda: model()["execution_state"] == "idle")
    with Notebook(front.url, kernel, token, v1=True, session=first.session) as again:
        assert text_of(again.finish(cell)) == "unseen\n"
        until(lambda: site.ask(ListCheckpoints("flo", site.kernels("flo")[0].id)))
        assert "KernelDied" in again.run("lost = 1; os._exit(3)")
        assert again.run("print('os' in dir(), 'lost' in dir())") == "True False\n"
        assert front.call("DELETE", path, token).status_code == 204
        again.wait_until_closed()
    assert site.kernels("flo") == [] == front.call("GET", "api/sessions", token).json()

    assert front.call("GET", f"nowhere?token={token}").status_code == 404
    log = until(lambda: "nowhere" in (text := front.log.read_text()) and text)
    assert re.search(rf"user=flo credential=\w+ from=127.0.0.1 POST .* started kernel={kernel.replace('-', '')}", log)
    assert re.search(r"user=flo .* DELETE '/api/sessions/.* 204", log)
    assert not re.search(r"rk1\.[\w-]", log) and "unseen" not in log and "Traceback" not in log


def test_bad_and_oversized_input_is_refused_and_the_kernel_lives(site, front):
    token = site.issue("gil").token
    for body in (b"{", b"[]", b'{"name": 3}', b'{"name": "../x"}', b'{"env": {"A=": "b"}}', b"\xff"):
        assert front.call("POST", "api/kernels", token, data=body).status_code == 400, body
    assert front.call("POST", "api/kernels", token, json={"name": "special"}).status_code == 403
    connection = http.client.HTTPConnection(front.url.removeprefix("http://"), timeout=30)
    connection.request("POST", "/api/kernels", headers={"Authorization": f"token {token}", "Content-Length": 2**21})
    assert connection.getresponse().status == 400
    connection.close()

    kernel = start(front, token)
    too_large = b"\x82\xff" + (17 * 2**20).to_bytes(8, "big")
    for frame, code in [(websocket.ABNF.create_frame("[]", 1).format(), 1007), (too_large, 1009)]:
        with Notebook(front.url, kernel, token) as notebook:
            notebook.socket.sock.sendall(frame)
            while (answer := notebook.socket.recv_frame()).opcode != websocket.ABNF.OPCODE_CLOSE:
                pass
            assert int.from_bytes(answer.data[:2], "big") == code
    with Notebook(front.url, kernel, token) as notebook:
        assert notebook.run("print(1)") == "1\n"


def test_tls_and_the_limit_on_requests(site, tmp_path):
    authority = certipy.Certipy(store_dir=str(tmp_path / "tls"))
    ca = authority.create_ca("ca")["files"]["cert"]
    files = authority.create_signed_pair("gateway", "ca", alt_names=["IP:127.0.0.1"])["files"]
    options = ["--certfile", files["cert"], "--keyfile", files["key"], "--rate=0.6"]
    greedy, calm = site.issue("hu"), site.issue("ian")
    with gateway(site, tmp_path, *options, scheme="https", verify=ca) as server:
        kernel = start(server.ready(), calm.token)
        with pytest.raises(requests.exceptions.SSLError):
            server.call("GET", "health", verify=True)
        for token, status in [(greedy.token, 200), ("guess", 403)]:
            assert server.call("GET", "api/kernels", token).status_code == status
            until(lambda: server.call("GET", "api/kernels", token).status_code == 429)  # noqa: B023
        with Notebook(server.url, kernel, calm.token, sslopt={"context": ssl.create_default_context(cafile=ca)}) as tab:
            assert tab.run("print(2)") == "2\n"
