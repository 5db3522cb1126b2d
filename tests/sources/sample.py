"""A small file, and ways to get it wrong."""

from dispatcher.model.service import Service

TEXT = """\
node: edge-a
services:
  - name: web
    vips: [192.0.2.10]
    ports:
      - {port: 80, targetPort: 8080}
    sessionAffinity: ClientIP
    backends:
      - name: one
        address: 10.0.0.1
        weight: 2
      - name: two
        address: 10.0.0.2
    policy:
      algorithm: Hash
  - name: dns
    vips: [192.0.2.11]
    ports:
      - {port: 53, protocol: UDP}
"""


def edited(old, new):
    assert old in TEXT
    return TEXT.replace(old, new, 1)


def service(name="web", vip="192.0.2.10", ports=({"port": 80},), **keys):
    return Service.model_validate({"name": name, "vips": [vip], "ports": ports, **keys})
