"""Reaching a cluster by its dashboard's URL: what goes wrong. tests/platforms has the real Jobs API."""

import importlib.metadata
import json
import os
import sys

import pytest
from ingress import serving
from packaging.requirements import Requirement
from support import free_port

import raykernels
from raykernels.client.discovery import clusters
from raykernels.errors import AccessDenied, ClusterUnreachable, InvalidRequest


def up(url):
    return clusters.up(clusters.find(url), None)


def version(number):
    return 200, json.dumps({"ray_version": number}).encode(), {}


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("http://head:8265/", "http://head:8265"),
        ("head:8265", "http://head:8265"),
        ("HTTPS://ray.example.org/ml/#/jobs ", "https://ray.example.org/ml"),
        ("http://[::1]:8265?x=1", "http://[::1]:8265"),
    ],
)
def test_a_url_as_people_paste_it(typed, url):
    assert clusters.find(typed).ray == url


def test_a_password_in_the_url_is_refused_and_not_repeated():
    with pytest.raises(InvalidRequest, match="RAY_JOB_HEADERS") as refusal:
        clusters.find("https://me:hunter2@ray.example.org")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("answer", "error", "advice"),
    [
        (version("2.49.2"), ClusterUnreachable, "has Ray 2.49.2, and raykernels needs 2.52.*token authentication"),
        ((401, b"", {}), AccessDenied, "refuses this machine's token"),
        ((404, b"", {}), ClusterUnreachable, "with the ingress's path"),
        ((302, b"", {"Location": "/login?state=secret"}), ClusterUnreachable, r"redirects to /login\. "),
        ((200, b"<html>", {}), ClusterUnreachable, "is not Ray's dashboard"),
    ],
)
def test_each_answer_gets_its_advice(answer, error, advice):
    with serving(lambda request, body: answer) as url, pytest.raises(error, match=advice):
        up(url)


def test_nothing_listens():
    with pytest.raises(ClusterUnreachable, match="--dashboard-host"):
        up(f"http://127.0.0.1:{free_port()}")


def test_a_certificate_is_checked(tmp_path):
    with serving(None, tmp_path) as url, pytest.raises(ClusterUnreachable, match="SSL_CERT_FILE"):
        up(url)


def test_the_token_is_sent_only_when_asked_for_and_beside_the_ingresss_own(monkeypatch):
    seen = []

    def answer(request, body):
        seen.append((request.headers["Authorization"], request.headers["X-Ray-Authorization"]))
        return version("2.0.0") if seen[1:] else (401, b"", {})

    monkeypatch.setenv("RAY_JOB_HEADERS", '{"authorization": "Basic abc"}')
    with serving(answer) as url, pytest.raises(ClusterUnreachable):
        up(url)
    assert seen == [("Basic abc", None), ("Basic abc", f"Bearer {os.environ['RAY_AUTH_TOKEN']}")]


def test_an_old_ray_on_this_machine_is_refused_with_the_way_around_it(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "2.49.2")
    with pytest.raises(ClusterUnreachable, match=r"has Ray 2\.49\.2.*http://HEAD:8265"):
        up(f"ray://127.0.0.1:{free_port()}")


def test_on_a_mac_the_embedded_cluster_says_what_to_do_instead(monkeypatch):
    endpoint = clusters.find("embedded")
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(raykernels.ClusterUnreachable, match=r"cannot run on macOS.*http://HEAD:8265"):
        endpoint.refresh()


@pytest.mark.parametrize(
    ("system", "machine", "has_wheel"),
    [("linux", "aarch64", True), ("darwin", "arm64", True), ("darwin", "x86_64", False), ("win32", "ARM64", False)],
)
def test_ray_is_required_only_where_it_has_a_wheel(system, machine, has_wheel):
    [ray] = [each for each in map(Requirement, importlib.metadata.requires("raykernels")) if each.name == "ray"]
    assert ray.marker.evaluate({"sys_platform": system, "platform_machine": machine}) == has_wheel
