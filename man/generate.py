"""Write the section 1 manual pages from the commands themselves. With --check, only compare them."""

import inspect
import sys
from pathlib import Path

import click

from aptdet_cli import __version__
from aptdet_cli.cli import COMMANDS, aptdet

EXIT_STATUS = (
    "0 on success, 2 on wrong usage, and 1 on any other failure, with one line on standard error that names"
    " the file, the cause and the remedy."
)


def roff(text: str) -> str:
    escaped = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq").replace("`", r"\(ga")
    return "\n".join(rf"\&{line}" if line.startswith(".") else line for line in escaped.splitlines())


def definitions(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f".TP\n\\fB{roff(term)}\\fR\n{roff(meaning)}" for term, meaning in rows)


def paragraph(text: str) -> str:
    """Click marks with \\b a paragraph whose lines must stay as they are."""
    return f".nf\n{roff(text[2:])}\n.fi" if text.startswith("\b\n") else roff(text)


def page(words: list[str], command: click.Command, summary: str) -> str:
    context = click.Context(command, info_name=" ".join(words), **aptdet.context_settings)
    description, _, examples = inspect.cleandoc(command.help or "").partition("\b\nExamples:\n")
    options = [row for option in command.get_params(context) if (row := option.get_help_record(context))]
    is_main = command is aptdet
    sections = {
        "NAME": roff(f"{'-'.join(words)} - {summary[0].lower()}{summary[1:]}"),
        "SYNOPSIS": f".B {' '.join(words)}\n{roff(' '.join(command.collect_usage_pieces(context)))}",
        "DESCRIPTION": "\n.PP\n".join(map(paragraph, description.strip().split("\n\n"))),
        "COMMANDS": definitions([(f"aptdet-{name}(1)", text) for name, text in COMMANDS.items()] * is_main),
        "OPTIONS": definitions(options),
        "EXAMPLES": f".nf\n{roff(inspect.cleandoc(chr(10) + examples))}\n.fi",
        "EXIT STATUS": EXIT_STATUS,
        "SEE ALSO": roff("aptdet-formats(5)" if is_main else "aptdet(1), aptdet-formats(5)"),
    }
    title = f'.TH {"-".join(words).upper()} 1 "" "aptdet {__version__}" "aptdet manual"\n'
    return title + "".join(f".SH {name}\n{body}\n" for name, body in sections.items() if body)


def pages() -> dict[str, str]:
    made = {"aptdet.1": page(["aptdet"], aptdet, "Pretrain object detectors on unlabelled images")}
    for name, summary in COMMANDS.items():
        made[f"aptdet-{name}.1"] = page(["aptdet", name], aptdet.get_command(None, name), summary)
    return made


if __name__ == "__main__":
    folder = Path(__file__).parent / "man1"
    if "--check" not in sys.argv:
        for name, text in pages().items():
            (folder / name).write_text(text)
    elif pages() != {path.name: path.read_text() for path in folder.glob("*.1")}:
        sys.exit("man/ differs from the commands; run `make man`")
