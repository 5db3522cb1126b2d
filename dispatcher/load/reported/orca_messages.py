"""The parts of ORCA's protobuf messages that we read, from xds.data.orca.v3."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.duration_pb2 import Duration

# Declared as proto2, which is the same on the wire, but tells a zero from a field that is not set.
_SCHEMA = """
name: "orca.proto"
message_type {
  name: "Report"
  field { number: 1 name: "cpu_utilization" type: TYPE_DOUBLE }
  field { number: 2 name: "mem_utilization" type: TYPE_DOUBLE }
  field { number: 5 name: "utilization" label: LABEL_REPEATED type_name: "UtilizationEntry" }
  field { number: 6 name: "rps_fractional" type: TYPE_DOUBLE }
  field { number: 7 name: "eps" type: TYPE_DOUBLE }
  field { number: 8 name: "named_metrics" label: LABEL_REPEATED type_name: "NamedMetricsEntry" }
  field { number: 9 name: "application_utilization" type: TYPE_DOUBLE }
  nested_type { name: "UtilizationEntry" %(entry)s }
  nested_type { name: "NamedMetricsEntry" %(entry)s }
}
message_type {
  name: "Request"
  field { number: 1 name: "report_interval" type: TYPE_BYTES }
}
"""
_ENTRY = """
options { map_entry: true }
field { number: 1 name: "key" type: TYPE_STRING }
field { number: 2 name: "value" type: TYPE_DOUBLE }
"""

_file = text_format.Parse(_SCHEMA % {"entry": _ENTRY}, descriptor_pb2.FileDescriptorProto())
_classes = message_factory.GetMessages([_file], descriptor_pool.DescriptorPool())

Report: Any = _classes["Report"]


def request(interval: float) -> bytes:
    duration = Duration()
    duration.FromMilliseconds(round(interval * 1000))
    message = _classes["Request"](report_interval=duration.SerializeToString())
    return bytes(message.SerializeToString())
