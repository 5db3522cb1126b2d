"""The standard `grpc.health.v1.Health/Check` call, on a new connection."""

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from dispatcher.health.probes import ProbeError
from dispatcher.health.probes.tls import credentials
from dispatcher.health.target import Target

_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", 4096),
    # A shared subchannel would carry its reconnection backoff from one probe to the next.
    ("grpc.use_local_subchannel_pool", 1),
)
# gRPC's own account of a failure may quote the backend, so it is never passed on.
_CAUSES = {
    "connection refused": "connection refused",
    "certificate_verify_failed": "bad certificate",
    "hostname verification": "bad certificate: it is for another name",
    "handshake": "TLS failed",
}


async def probe(target: Target) -> None:
    request = HealthCheckRequest(service=target.check.grpc_service)
    try:
        async with _channel(target) as channel:
            reply = await HealthStub(channel).Check(request)
    except grpc.aio.AioRpcError as error:
        details = (error.details() or "").lower()
        causes = (cause for phrase, cause in _CAUSES.items() if phrase in details)
        raise ProbeError(next(causes, error.code().name)) from None
    if reply is None or reply.status != HealthCheckResponse.SERVING:
        raise ProbeError("not serving")


def _channel(target: Target) -> grpc.aio.Channel:
    check = target.check
    address = f"{'ipv6' if ':' in target.host else 'ipv4'}:{target.authority}"
    options = (*_OPTIONS, ("grpc.default_authority", check.server_name or target.authority))
    if not (check.tls or check.tls_files):
        return grpc.aio.insecure_channel(address, options)
    pem = credentials(check.tls_files)
    secrets = grpc.ssl_channel_credentials(pem.ca, pem.key or pem.cert, pem.cert)
    return grpc.aio.secure_channel(address, secrets, options)
