"""Which GPUs the kubelet gave each pod. Imported only once a pod has one: gRPC is large."""

from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from dispatcher.model.errors import HostError
from dispatcher.model.load import is_gpu_name
from dispatcher.sources.kubernetes.mirror import key_of
from dispatcher.sources.kubernetes.objects import is_gpu

LIST = "/v1.PodResourcesLister/List"

# The fields that we read of the kubelet's podresources/v1 reply.
_SCHEMA = """
name: "pod_resources.proto"
syntax: "proto3"
message_type {
  name: "Reply"
  field { number: 1 name: "pods" label: LABEL_REPEATED type_name: "Pod" }
}
message_type {
  name: "Pod"
  field { number: 1 name: "name" type: TYPE_STRING }
  field { number: 2 name: "namespace" type: TYPE_STRING }
  field { number: 3 name: "containers" label: LABEL_REPEATED type_name: "Container" }
}
message_type {
  name: "Container"
  field { number: 2 name: "devices" label: LABEL_REPEATED type_name: "Devices" }
}
message_type {
  name: "Devices"
  field { number: 1 name: "resource" type: TYPE_STRING }
  field { number: 2 name: "ids" label: LABEL_REPEATED type: TYPE_STRING }
}
"""
_file = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
Reply: Any = message_factory.GetMessages([_file], descriptor_pool.DescriptorPool())["Reply"]


def list_gpus(socket: Path) -> dict[str, tuple[str, ...]]:
    """The devices of every pod on the node, by its key. Blocks."""
    try:
        with grpc.insecure_channel(f"unix:{socket}") as channel:
            reply = channel.unary_unary(LIST, bytes, Reply.FromString)(b"", timeout=5)
    except grpc.RpcError as error:
        why = error.code().name.lower().replace("_", " ")
        raise HostError(f"cannot ask {socket} which GPUs pods have: {why}") from None
    return {key_of(pod.name, pod.namespace): _gpus_of(pod) for pod in reply.pods}


def _gpus_of(pod: Any) -> tuple[str, ...]:
    groups = (each for container in pod.containers for each in container.devices)
    ids = {name for group in groups if is_gpu(group.resource) for name in group.ids}
    return tuple(sorted(filter(is_gpu_name, ids)))
