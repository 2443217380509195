"""A real JupyterHub, with the gateway as its service. Ada's server uses raykernels itself; Bo's is in gateway mode."""

import contextlib
import json
import os
import sys
from pathlib import Path

import psutil
import pytest
import websocket
from support import free_port, until
from users_support import Notebook, Server, call, shared_site, site  # noqa: F401

import raykernels
from raykernels.client.discovery import hub as client
from raykernels.jupyter import kernelspec
from raykernels.wire.users import ListCredentials, Revoke

# ruff: noqa: F811

ADMIN = "the-tests-own-hub-token"
HUB = """
import sys
c.JupyterHub.bind_url = "http://127.0.0.1:{port}"
c.JupyterHub.hub_bind_url = "http://127.0.0.1:{hub_port}"
c.ConfigurableHTTPProxy.api_url = "http://127.0.0.1:{proxy_port}"
c.JupyterHub.authenticator_class = "null"
c.JupyterHub.spawner_class = "simple"
c.JupyterHub.tornado_settings = {{"slow_spawn_timeout": 0}}
c.Authenticator.allowed_users = {{"ada", "bo"}}
c.JupyterHub.load_groups = {{"vision": {{"users": ["ada"]}}}}
c.JupyterHub.services = [
    {{
        "name": "raykernels",
        "url": "{gateway}",
        "command": [sys.executable, "-m", "raykernels", "gateway", "--token-file=gateway.token", "--hub-poll=1"],
    }},
    {{"name": "tests", "api_token": "{admin}"}},
]
c.JupyterHub.load_roles = [
    {{"name": "kernels", "services": ["raykernels"], "scopes": ["read:servers", "read:tokens", "read:users:groups"]}},
    {{"name": "admin", "services": ["tests"]}},
]
c.SimpleLocalProcessSpawner.home_dir_template = "{folder}/{{username}}"
c.Spawner.cmd = [sys.executable, "-m", "jupyterhub.singleuser", "--allow-root"]
c.Spawner.poll_interval = 1
c.Spawner.start_timeout = c.Spawner.http_timeout = 180


def prepare(spawner):
    url = "{gateway}/services/raykernels"
    if spawner.user.name == "ada":
        spawner.environment = {{"RAYKERNELS_GATEWAY": url, "JUPYTER_PATH": "{folder}/share/jupyter"}}
        spawner.args = ["--ServerApp.kernel_spec_manager_class=raykernels.jupyter.profiles.ProfileKernelSpecManager"]
    else:
        token = lambda spawner: spawner.api_token
        spawner.environment = {{"JUPYTER_GATEWAY_URL": url, "JUPYTER_GATEWAY_AUTH_TOKEN": token}}
    spawner.args = [*spawner.args, "--ServerApp.jpserver_extensions=raykernels.lab=True"]
    spawner.environment["JUPYTER_NO_CONFIG"] = "1"  # without JupyterLab's extensions it starts sooner


c.Spawner.pre_spawn_hook = prepare
"""


class Hub(Server):
    def api(self, method, path, **options):
        response = self.call(method, f"hub/api/{path}", ADMIN, **options)
        assert response.ok, response.text
        return response.content and response.json()

    def server_of(self, user):
        return self.api("GET", f"users/{user}")["servers"].get("", {})

    def notebook(self, user, kernel_name):
        url = f"{self.url}/user/{user}"
        response = call("POST", f"{url}/api/kernels", ADMIN, json={"name": kernel_name})
        assert response.status_code == 201, response.text
        return Notebook(url, response.json()["id"], ADMIN)


@pytest.fixture(scope="module")
def hub(shared_site, tmp_path_factory):
    folder, port, gateway = tmp_path_factory.mktemp("hub"), free_port(), f"http://127.0.0.1:{free_port()}"
    (folder / "gateway.token").write_text((issuer := shared_site.issue(None)).token)
    ports = {"port": port, "hub_port": free_port(), "proxy_port": free_port()}
    (folder / "jupyterhub_config.py").write_text(HUB.format(folder=folder, gateway=gateway, admin=ADMIN, **ports))
    for profile in ("special", "not-hers"):
        kernelspec.install(profile, kernelspec.build(profile, {"profile": profile}), prefix=str(folder))
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}  # the proxy's command is there
    command, url = [sys.executable, "-m", "jupyterhub"], f"http://127.0.0.1:{port}"
    with Hub(command, url, "services/raykernels/health", folder / "hub.log", env) as server:
        server.gateway, server.issuer = f"{gateway}/services/raykernels", issuer.id
        yield server.ready()


def test_two_users_run_cells_and_their_kernels_go_with_their_servers(site, hub):
    for user in ("ada", "bo"):
        hub.api("POST", f"users/{user}/server")
    until(lambda: all(hub.server_of(user).get("ready") for user in ("ada", "bo")), 200)
    with hub.notebook("ada", "special") as ada, hub.notebook("bo", "small") as bo:
        for user, notebook in [("ada", ada), ("bo", bo)]:
            pid = notebook.run("import os, time; print(os.getpid())")
            assert [f"{info.pid}\n" for info in site.kernels(user)] == [pid]
        specs = call("GET", f"{hub.url}/user/bo/api/kernelspecs", ADMIN).json()["kernelspecs"]
        assert list(specs) == ["small", "locked"]
        offered = call("GET", f"{hub.url}/user/ada/api/kernelspecs", ADMIN).json()
        ours = {name for name, each in offered["kernelspecs"].items() if "raykernels" in each["spec"]["metadata"]}
        assert (offered["default"], ours) == ("small", {"small", "locked", "special"})
        assert "python3" in offered["kernelspecs"]
        panel = call("GET", f"{hub.url}/user/ada/raykernels/cluster", ADMIN).json()["value"]
        assert [kernel["info"]["namespace"] for kernel in panel["kernels"]] == ["ada"]
        events = f"{hub.url.replace('http', 'ws')}/user/ada/raykernels/events"
        with contextlib.closing(websocket.create_connection(events, header=[f"Authorization: token {ADMIN}"])) as told:
            [started] = call("GET", f"{hub.url}/user/ada/api/kernels", ADMIN).json()
            told.send(json.dumps({"order": "watch", "key": "", "kernel": started["id"]}))
            assert json.loads(told.recv())["status"]["profile"] == "special"
        refused = call("POST", f"{hub.url}/user/bo/api/kernels", ADMIN, json={"name": "special"})
        assert refused.status_code == 403, refused.text
        with hub.notebook("ada", "small") as second:
            assert "Error" not in second.run("%raykernel detach")

        scratch = Path(site.kernels("bo")[0].scratch)
        bo.begin("while not os.path.exists('go'): time.sleep(0.01)\nos.mkdir('finished')")
        bo.wait_for("execute_input")
        # As when a pod is lost: Bo's server has no last word.
        dying = psutil.Process(hub.server_of("bo")["state"]["pid"])
        assert hub.process.pid in [parent.pid for parent in dying.parents()]
        dying.kill()
    hub.api("DELETE", "users/ada/server")

    until(lambda: not [each for each in site.ask(ListCredentials()) if each.issuer == hub.issuer])
    assert [info.state for info in site.kernels("bo")] == ["busy"]
    (scratch / "go").mkdir()
    until(lambda: not site.kernels("bo"))
    assert (scratch / "finished").exists()
    assert site.kernels("bo", dead=True)[-1].reason == "its owner's server stopped"
    assert [(info.profile, info.owner) for info in site.kernels("ada")] == [("small", None)]


def test_which_hub_tokens_are_exchanged_and_how_groups_follow(site, hub, monkeypatch, starter):
    def token(*scopes):
        return hub.api("POST", "users/bo/tokens", json={"scopes": scopes})

    def exchange(text):
        monkeypatch.setenv("JUPYTERHUB_API_TOKEN", text)
        return client.exchange(hub.gateway)

    deleted, good = token("access:servers!user"), token("access:servers!user")
    hub.api("DELETE", f"users/bo/tokens/{deleted['id']}")
    for wrong in (deleted["token"], token("read:users:name!user")["token"], ADMIN, "x" * 32, site.issue("bo").token):
        with pytest.raises(raykernels.AccessDenied, match="HTTP 403"):
            exchange(wrong)
    assert exchange(good["token"]) == exchange(good["token"])

    monkeypatch.delenv("RAYKERNELS_CLUSTER", raising=False)
    monkeypatch.setenv("RAYKERNELS_GATEWAY", hub.gateway)
    with pytest.raises(raykernels.AccessDenied, match="the profile 'special'"):
        starter(profile="special")
    hub.api("POST", "groups/vision/users", json={"users": ["bo"]})

    def on_gpu():
        with contextlib.suppress(raykernels.AccessDenied):
            return starter(profile="special")

    assert until(on_gpu).info().namespace == "bo"
    hub.api("DELETE", "groups/vision/users", json={"users": ["bo"]})

    (credential,) = [
        each for each in site.ask(ListCredentials()) if each.issuer == hub.issuer and each.hub_token.id == good["id"]
    ]
    site.ask(Revoke(credential.id))
    for _ in range(2):  # the gateway forgets it at the first, and asks for it anew at the second
        with pytest.raises(raykernels.AccessDenied):
            exchange(good["token"])
    hub.api("DELETE", f"users/bo/tokens/{good['id']}")
    until(lambda: not site.kernels("bo"))
