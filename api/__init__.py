"""What operators touch: the admin API and the `headroom` command."""
