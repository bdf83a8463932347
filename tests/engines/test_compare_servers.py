"""`examples/compare_servers.py`, against a stand-in for a server."""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest

SCRIPT = Path(__file__).parents[2] / "examples/compare_servers.py"


class Completions(BaseHTTPRequestHandler):
    """It continues each prompt as `server.answers` says, and lists the choices backwards."""

    def do_GET(self):
        self.reply(200 if self.path == "/v1/models" else 404, {"data": [{"id": "model"}]})

    def do_POST(self):
        self.server.asked.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if body["max_tokens"] > 1000:
            return self.reply(400, {"message": "too many tokens"})
        choices = [
            {"index": i, "logprobs": {"tokens": [*tokens], "token_logprobs": logs}}
            for i, (tokens, logs) in enumerate(self.server.answers)
        ]
        return self.reply(200, {"choices": choices[::-1], "usage": {"completion_tokens": 6}})

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompts.txt").write_bytes("\ufeffOne\r\n\r\nTwo\r\n".encode())
    with HTTPServer(("127.0.0.1", 0), Completions) as server:
        server.url, server.asked = f"http://127.0.0.1:{server.server_port}", []
        server.answers = [("abc", [-1, -2, -3]), ("def", [-1, -1, -1])]
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def run(*arguments):
    variables = os.environ | {"no_proxy": "*"}
    return subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True, env=variables)


def test_tokens_are_compared_until_the_answers_part(server):
    assert run("record", server.url, "prompts.txt", "stock.json").returncode == 0
    server.answers = [("abc", [-1, -2.1, -3]), ("dxf", [-1.3, -9, -9])]
    assert run("record", f"{server.url}/v1/", "prompts.txt", "cula.json").returncode == 0
    assert [server.asked[-1][key] for key in ("prompt", "model")] == [["One", "Two"], "model"]
    *lines, rates = run("compare", "stock.json", "cula.json").stdout.splitlines()
    assert lines == [
        "Answers with the same tokens: 1 of 2",
        "Tokens before the answers part: 4 of 6",
        "Their log-probabilities differ by 0.1000 on average, and 0.3000 at most",
    ]
    assert rates.startswith("Tokens a second: ")
    assert json.loads(Path("cula.json").read_text())["answers"][0][0] == ["a", -1]


def test_runs_that_asked_for_different_things_are_refused(server):
    run("record", server.url, "prompts.txt", "stock.json")
    run("record", server.url, "prompts.txt", "cula.json", "--tokens", "3")
    done = run("compare", "stock.json", "cula.json")
    assert done.returncode == 1
    assert "differ in their prompts, their model or their --tokens" in done.stderr


def test_the_servers_complaint_is_shown(server):
    done = run("record", server.url, "prompts.txt", "stock.json", "--tokens", "2000")
    assert "answered 400" in done.stderr
    assert "too many tokens" in done.stderr
    assert not Path("stock.json").exists()
