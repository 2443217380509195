"""Tiny wheels, and indexes that serve them."""

import base64
import contextlib
import functools
import http.server
import subprocess
import threading
import zipfile

import uv


def wheel(folder, name, version="1.0", requires=(), files=()):
    """Its module has VERSION, a class Thing, and a function main that is also a program of the wheel's name."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
    contents = {
        f"{name}.py": f"VERSION = {version!r}\nclass Thing: pass\ndef main(): print(VERSION)\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
        **dict(files),
    }
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in contents.items():
            archive.writestr(member, text)
        archive.writestr(f"{info}/RECORD", "".join(f"{member},,\n" for member in [*contents, f"{info}/RECORD"]))
    return path


def publish(index, name, *arguments, **options):
    """Put a wheel on the index that the folder `index` is."""
    return wheel(index / name.replace("_", "-"), name, *arguments, **options)


@contextlib.contextmanager
def serving(index, login=None, gate=None):
    """Serve that folder on loopback, and yield `host:port`. With `login`, only to those who give `user:password`.

    With `gate`, an Event, no request is answered until that is set.
    """

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if gate:
                gate.wait(60)
            if login and self.headers["Authorization"] != f"Basic {base64.b64encode(login.encode()).decode()}":
                return self.send_error(401)
            return super().send_head()

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=index)) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def pyproject(folder, dependencies, more=""):
    folder.mkdir(parents=True, exist_ok=True)
    text = (
        f'[project]\nname = "study"\nversion = "1"\nrequires-python = ">=3.10"\ndependencies = {dependencies}\n{more}'
    )
    (folder / "pyproject.toml").write_text(text)
    return folder / "pyproject.toml"


def lock(folder, *arguments):
    subprocess.run([uv.find_uv_bin(), "lock", "--quiet", "--no-config", *arguments], cwd=folder, check=True)
    return folder / "uv.lock"
