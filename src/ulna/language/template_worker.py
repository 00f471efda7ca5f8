"""The child process that renders a chat template: JSON in, and JSON out.

It is run as a script and imports only `system` of Ulna, so that it starts quickly. Its arguments
are the parent's `sys.path`.
"""

import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

MEMORY_BYTES = 256 << 20
CPU_SECONDS = 10
# What a template may write, beyond a few copies of its input.
OUTPUT_CHARACTERS = 1 << 20


class RefusalError(Exception):
    """A template's own complaint about the messages."""


def _refuse(message: object) -> NoReturn:
    raise RefusalError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _render(template: str, variables: dict[str, Any]) -> str:
    """Render with the settings, filters and functions that transformers gives a template."""
    from jinja2.ext import Extension, loopcontrols
    from jinja2.parser import Parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """`{% generation %}` marks the assistant's text for training, and adds nothing to it."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Parser) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda x: time.strftime(x))
    return environment.from_string(template).render(variables)


def main() -> None:
    sys.path.append(str(Path(__file__).parents[1]))
    system = importlib.import_module("system").SYSTEM
    sys.path[:] = sys.argv[1:]
    # Importing is most of this process's time, and need not wait for the request.
    importlib.import_module("jinja2.sandbox")
    received = sys.stdin.buffer.read()
    # The limit on CPU time ends this process even if its parent has been killed.
    system.limit_resources(CPU_SECONDS, MEMORY_BYTES + 32 * len(received))
    request = json.loads(received)
    try:
        text = _render(request["template"], request["variables"])
        is_bounded = len(text) <= OUTPUT_CHARACTERS + 4 * len(received)
        reply = {"text": text} if is_bounded else {"error": f"it wrote {len(text):,} characters"}
    except RefusalError as error:
        reply = {"refusal": str(error)[:500]}
    except MemoryError:
        reply = {"error": "it needs too much memory"}
    except Exception as error:
        reply = {"error": f"{type(error).__name__}: {str(error)[:500]}"}
    json.dump(reply, sys.stdout)


if __name__ == "__main__":
    main()
