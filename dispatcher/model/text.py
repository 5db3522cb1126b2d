"""Keeps what users wrote as text."""


def printable(text: str) -> str:
    """`text` with control characters escaped, so that it is safe in a terminal or a log."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
