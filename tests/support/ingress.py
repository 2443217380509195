"""A cluster that serves Ray's Jobs API, and an ingress in front of it, with TLS and a path prefix."""

import contextlib
import http.client
import http.server
import ssl
import subprocess
import threading

from support import RayCluster, free_port

PREFIX = "/teams/ml"


def cluster_with_jobs(cpus, **options):
    port = free_port()
    arguments = ["--include-dashboard=true", f"--dashboard-port={port}"]
    # The agent that exports metrics also runs jobs, and Ray is to start its workers as usual.
    env = {"RAYKERNELS_TEST_FORK_WORKERS": "0", "RAY_enable_metrics_collection": "0"}
    cluster = RayCluster(cpus, needs=["metrics"], arguments=arguments, env=env, **options)
    cluster.dashboard_port = port
    return cluster


@contextlib.contextmanager
def serving(answer, certificate_in=None):
    """Yield the URL of a server that replies with `answer(request, body)`: a status, a body and further headers."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def respond(self):
            status, body, headers = answer(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            self.send_response(status)
            for name, text in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, text)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_PUT = do_POST = do_DELETE = respond

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if certificate_in:
            certificate, key = certificate_in / "certificate.pem", certificate_in / "key.pem"
            command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=ingress".split()  # noqa: SIM905
            command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
            subprocess.run(command, check=True, capture_output=True)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, key)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http{'s' * bool(certificate_in)}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def ingress(cluster):
    """Yield its URL. Like nginx by default, it takes requests of up to 1 MiB. Its certificate is in cluster.folder."""

    def forward(request, body):
        if not request.path.startswith(f"{PREFIX}/"):
            return 404, b"", {}
        if len(body) > 2**20:
            return 413, b"", {}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", cluster.dashboard_port)) as head:
            head.request(request.command, request.path.removeprefix(PREFIX), body, dict(request.headers))
            response = head.getresponse()
            return response.status, response.read(), {}

    with serving(forward, cluster.folder) as url:
        yield url + PREFIX
