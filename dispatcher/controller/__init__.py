"""The one elected writer of Kubernetes objects: addresses, status and Events."""
