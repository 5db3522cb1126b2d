"""What a tenant's kubeconfig may do."""

import asyncio
import base64
import ssl

import pytest
import yaml
from aiohttp import web

from dispatcher.controller.scaler.kubeconfig import Kubeconfig
from dispatcher.model.errors import InvalidError
from dispatcher.sources.kubernetes.client import ApiError

SECRET = "s3cret-0123456789"


def kubeconfig(cluster=(), user=(), **keys):
    config = {
        "current-context": "here",
        "contexts": [{"name": "here", "context": {"cluster": "c", "user": "u", "namespace": "x"}}],
        "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1", **dict(cluster)}}],
        "users": [{"name": "u", "user": {"token": SECRET, **dict(user)}}],
    }
    return Kubeconfig.parse("Secret away", yaml.safe_dump(config | keys).encode())


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"user": {"exec": {"command": "true"}}}, "exec runs a command"),
        ({"user": {"auth-provider": {"name": "gcp"}}}, "auth-provider runs a command"),
        ({"user": {"tokenFile": "token"}}, "tokenFile reads a file"),
        ({"user": {"client-key": "key.pem"}}, "client-key reads a file"),
        ({"user": {"client-certificate": "cert.pem"}}, "client-certificate reads a file"),
        ({"cluster": {"certificate-authority": "ca.pem"}}, "certificate-authority reads a file"),
        ({"cluster": {"proxy-url": "http://127.0.0.1:1"}}, "proxy-url is not supported"),
        ({"cluster": {"server": "http://127.0.0.1:1"}}, "server"),
        ({"cluster": {"server": f"https://u:{SECRET}@127.0.0.1:1"}}, "server"),
        ({"user": {"token": f"{SECRET}\nHost: other"}}, "token"),
        ({"current-context": "elsewhere"}, "current-context"),
    ],
)
def test_it_can_only_name_a_server_and_hold_credentials(keys, complaint):
    with pytest.raises(InvalidError, match=complaint) as caught:
        kubeconfig(**keys)
    assert SECRET not in str(caught.value)


def test_a_client_certificate_works_and_a_redirect_does_not(lab, tmp_path):
    cert, key = tmp_path / "cert", tmp_path / "key"
    lab.run(
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=both"
        f" -addext subjectAltName=IP:127.0.0.1 -out {cert} -keyout {key}"
    )
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    tls.load_cert_chain(cert, key)
    tls.verify_mode = ssl.CERT_REQUIRED
    cert_data, key_data = (base64.b64encode(each.read_bytes()).decode() for each in (cert, key))

    async def answer(request):
        if request.path == "/moved":
            raise web.HTTPFound("/")
        return web.json_response({"from": request.headers["Authorization"]})

    async def ask(path, key_data):
        runner = web.ServerRunner(web.Server(answer))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        server = f"https://127.0.0.1:{runner.addresses[0][1]}"
        config = kubeconfig(
            {"server": server, "certificate-authority-data": cert_data},
            {"client-certificate-data": cert_data, "client-key-data": key_data},
        )
        try:
            async with config.connect() as api:
                return await api.request("GET", path)
        finally:
            await runner.cleanup()

    assert asyncio.run(ask("/", key_data)) == {"from": f"Bearer {SECRET}"}
    with pytest.raises(ApiError, match="redirect"):
        asyncio.run(ask("/moved", key_data))
    with pytest.raises(InvalidError, match="unencrypted key"):
        asyncio.run(ask("/", cert_data))
