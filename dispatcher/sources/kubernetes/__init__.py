"""Services from a cluster. The controller shares `client`, `mirror`, `objects` and `policies`."""
