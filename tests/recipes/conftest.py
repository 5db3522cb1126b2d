import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dispatcher.lab import Cgroup, Dispatcher, Site
from tests.recipes.page import recipe


class Healthy(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/healthz" else 404)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def media_site(lab):
    """Runs a recipe on two pods, each with a cgroup and a health endpoint."""

    def start(heading):
        site = Site(lab, pods=2)
        config = recipe(heading)
        for pod, backend in zip(site.pods, config["services"][0]["backends"], strict=True):
            backend["load"]["cgroup"] = Cgroup(lab, pod.name).path
            with pod.enter():
                server = lab.enter_context(ThreadingHTTPServer(("", 8080), Healthy))
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            lab.callback(server.shutdown)
        Dispatcher(site.node, config).start()
        return site

    return start
