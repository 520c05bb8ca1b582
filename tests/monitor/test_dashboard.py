"""The dashboard's server, over real loopback sockets."""

import contextlib
import http.client
import json
import socket
from urllib.parse import urlsplit

import pytest

from paceline._monitor.recorder import Recorder
from paceline._monitor.sinks import dashboard
from paceline._protocol import records as r

from support.simulated_records import simulated_run


@pytest.fixture
def recorder(monkeypatch):
    monkeypatch.setattr(dashboard, "_INTERVAL_S", 0.01)
    with contextlib.closing(Recorder(None)) as recorder:
        yield recorder


def get(serving, path, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", urlsplit(serving.url).port, timeout=60)
    connection.request("GET", path, headers=headers)
    return connection.getresponse()


def updates(response):
    return (json.loads(line[5:]) for line in response if line.startswith(b"data:"))


def test_it_binds_loopback_and_answers_only_to_loopback_names(recorder):
    serving = recorder.serve(0, b"secret")

    assert serving.address.startswith("127.0.0.1:") and "token" not in serving.url
    for host in ("localhost:9", "127.0.0.1", "[::1]:3000"):
        assert get(serving, "/", Host=host).status == 200
    for host in ("rebound.example", "localhost.example:80", "127.0.0.1.example", ""):
        assert [get(serving, path, Host=host).status for path in ("/", "/events")] == [403, 403]


def test_a_wider_address_needs_its_token(recorder):
    serving = recorder.serve("0.0.0.0:0", b"secret")
    token = urlsplit(serving.url).query

    for query in ("", "token=", "token=%ff%00", token[:-1]):
        assert [get(serving, f"{path}?{query}").status for path in ("/", "/events")] == [403, 403]
    assert get(serving, f"/?{token}", Host="box1:80").status == 200
    assert next(updates(get(serving, f"/events?{token}")))["reset"]


def test_a_token_of_ones_own_holds_on_loopback_too(recorder, monkeypatch):
    monkeypatch.setenv("PACELINE_DASHBOARD_TOKEN", "a b&c")
    serving = recorder.serve(0, b"secret")

    assert get(serving, "/").status == 403
    assert get(serving, f"/?{urlsplit(serving.url).query}", Host="proxy.example").status == 200


def test_a_stalled_browser_holds_up_neither_the_run_nor_another_browser(recorder):
    serving = recorder.serve(0, b"secret")
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        stalled.connect(("127.0.0.1", urlsplit(serving.url).port))
        stalled.sendall(b"GET /events HTTP/1.1\r\nHost: localhost\r\n\r\n")
        lively = updates(get(serving, "/events"))
        for count in range(12):  # Far more than the kernel buffers.
            recorder.add(r.Metadata({"count": str(count), "bulk": "x" * 2**20}))
            next(u for u in lively if ["count", str(count)] in _metadata(u))
        for _, record in simulated_run(2, 6):
            recorder.add(record)
        recorder.close()

        *_, last = (update["parts"]["status"] for update in lively if "status" in update["parts"])
    assert last["phase"] == "completed"
    socket.create_server(("127.0.0.1", urlsplit(serving.url).port)).close()


def _metadata(update):
    return update["parts"].get("about", {}).get("metadata", [])
