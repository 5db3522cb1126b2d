"""`headroom top`: `view` is what is on screen, `draw` paints it, and `terminal` runs the two."""
