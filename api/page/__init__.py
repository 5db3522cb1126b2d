"""The read-only status page: drawn on the node, with no scripts and no outside assets."""
