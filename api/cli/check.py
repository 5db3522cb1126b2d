"""`check` and `schema`: help with the file, needing neither root nor a daemon."""

import json
from pathlib import Path
from typing import Annotated

import typer

from api.text import count


def check(
    file: Annotated[Path, typer.Argument(metavar="FILE", readable=False)],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the file as it is understood, with defaults.")
    ] = False,
) -> None:
    """Validate a configuration file."""
    from dispatcher.sources.file import FileSource

    desired = FileSource(file).read()
    services = desired.services.values()
    if as_json:
        dumps = [service.model_dump(mode="json") for service in services]
        print(json.dumps(desired.settings.model_dump(mode="json") | {"services": dumps}, indent=2))
    else:
        backends = sum(len(service.backends) for service in services)
        print(f"Valid: {count(len(services), 'Service')}, {count(backends, 'backend')}.")


def schema() -> None:
    """Print the JSON Schema of the configuration file."""
    from dispatcher.model.config import Config

    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print(json.dumps(dialect | Config.model_json_schema(), indent=2))
