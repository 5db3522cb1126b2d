import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/sites.md"


def example(sign):
    """The manual's one block of YAML that contains `sign`."""
    blocks = re.findall(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)
    [block] = [each for each in blocks if sign in each]
    return block
