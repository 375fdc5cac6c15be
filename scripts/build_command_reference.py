"""Generate docs/commands.md from the help of each command, so that the two cannot diverge."""

from pathlib import Path

import click

from idkrun.cli.main import cli

PAGE_PATH = Path(__file__).parents[1] / "docs" / "commands.md"
INTRODUCTION = """# Commands

This page is the `--help` of each command; `make docs` generates it. [Settings](settings.md) lists the keys for `--set`.

| Exit status | Meaning |
| --- | --- |
| 0 | Success: all output was written |
| 1 | A failure that the input did not cause, such as a full disk, a closed pipe or a failed task |
| 2 | Invalid input: a file, a setting or an argument. The message names the location, the value and the fix |
| 3 | `idkrun check` found that the policy violates its risk constraint |
| 130 | Interrupted |
"""


def render_page() -> str:
    """Return the Markdown of the page: the introduction, then one section for each command."""
    root_context = click.Context(cli, info_name="idkrun", terminal_width=110, help_option_names=["-h", "--help"])
    command_contexts = [click.Context(command, root_context, name) for name, command in cli.commands.items()]
    sections = [
        f"\n## {context.command_path}\n\n```text\n{context.get_help()}\n```\n"
        for context in [root_context, *command_contexts]
    ]
    return INTRODUCTION + "".join(sections)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
