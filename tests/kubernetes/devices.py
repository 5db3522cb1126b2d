"""GPUs that are not there, as the kubelet's gRPC services speak of them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

GPU = "GPU-5a0f3c1e-1111-2222-3333-444455556666"


def field(number, *parts):
    """A length-delimited protobuf field, written by hand so as not to share the schema."""
    body = b"".join(each.encode() if isinstance(each, str) else each for each in parts)
    size = [len(body)] if len(body) < 128 else [len(body) & 127 | 128, len(body) >> 7]
    return bytes([number << 3 | 2, *size]) + body


def serve(socket, service, **replies):
    """A server whose methods each give one reply. `ListAndWatch` then keeps its stream open."""

    def handler(name, reply):
        def stream(request, context):
            ended = threading.Event()
            context.add_callback(ended.set)
            yield reply
            ended.wait()

        if name == "ListAndWatch":
            return grpc.unary_stream_rpc_method_handler(stream)
        return grpc.unary_unary_rpc_method_handler(lambda request, context: reply)

    methods = {name: handler(name, reply) for name, reply in replies.items()}
    handlers = [grpc.method_handlers_generic_handler(service, methods)]
    server = grpc.server(ThreadPoolExecutor(4), handlers)
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    return server


@contextmanager
def device_plugin(kubelet_dir):
    """Offer one `nvidia.com/gpu` to a real kubelet."""
    plugins = kubelet_dir / "device-plugins"
    server = serve(
        plugins / "gpu.sock",
        "v1beta1.DevicePlugin",
        GetDevicePluginOptions=b"",
        ListAndWatch=field(1, field(1, GPU), field(2, "Healthy")),
        Allocate=field(1),
    )
    try:
        with grpc.insecure_channel(f"unix:{plugins}/kubelet.sock") as channel:
            offer = field(1, "v1beta1") + field(2, "gpu.sock") + field(3, "nvidia.com/gpu")
            channel.unary_unary("/v1beta1.Registration/Register")(offer, timeout=30)
        yield
    finally:
        server.stop(None)
