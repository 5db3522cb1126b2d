"""Readings that are pushed over REST."""

from dispatcher.load.meter import RESOURCES, Reading
from dispatcher.model.load import Report

LASTS = 10.0
# Until then the backend's silence counts as a failure. One push by hand must not mark it for ever.
FORGOTTEN_AFTER = 300.0


class PushedMeter:
    identity = name = "pushed load"
    promises = ()


def to_reading(report: Report) -> Reading:
    reading = Reading()
    for resource, gauge in RESOURCES.items():
        if (usage := getattr(report, resource.name.lower())) is not None:
            reading.add(gauge, usage)
    for name, number in report.metrics.items():
        reading.add(name, number)
    return reading
