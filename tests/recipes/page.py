from pathlib import Path

import yaml

PAGE = Path(__file__).parents[2] / "docs/recipes.md"


def code(heading, language):
    """The first block in `language` under a heading."""
    section = PAGE.read_text().split(f"\n## {heading}\n")[1]
    return section.split(f"```{language}\n")[1].split("```")[0]


def recipe(heading):
    return yaml.safe_load(code(heading, "yaml"))
