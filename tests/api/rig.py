"""One real daemon with every listener open, and clients for each."""

import ssl

import httpx
import yaml

from dispatcher.lab import Dispatcher, Site

LISTEN, METRICS = "127.0.0.1:9180", "127.0.0.1:9181"
TOKENS = {role: f"{role}-0123456789abcdef" for role in ("admin", "readOnly", "placements")}


def write_tokens(path, tokens):
    entries = [
        {"name": f"our-{role}", "role": role, "token": token}
        | ({"service": "echo"} if role == "placements" else {})
        for role, token in tokens.items()
    ]
    path.write_text(yaml.safe_dump({"tokens": entries}))
    return path


class InHost(httpx.HTTPTransport):
    def __init__(self, host, **options):
        super().__init__(**options)
        self.host = host

    def handle_request(self, request):
        with self.host.enter():
            return super().handle_request(request)


def client(host, url, token=None, *, authority=None):
    verify = ssl.create_default_context(cafile=authority) if authority else False
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    made = httpx.Client(
        transport=InHost(host, verify=verify), base_url=url, headers=headers, timeout=30
    )
    host.lab.callback(made.close)
    return made


class Rig:
    def __init__(self, lab, *options):
        self.site = Site(lab, pods=2, hosts=1)
        self.site.serve_echo()
        self.tokens = write_tokens(lab.directory / "tokens.yaml", TOKENS)
        self.daemon = Dispatcher(
            self.site.node,
            self.site.config(self.site.service()),
            options=["--listen", LISTEN, "--tokens", self.tokens, "--metrics", METRICS, *options],
        ).start()
        self.scraper = client(self.site.node, f"http://{METRICS}")

    def remote(self, token):
        return client(self.site.node, f"http://{LISTEN}", token)
