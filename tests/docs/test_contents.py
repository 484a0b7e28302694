"""The manual's links lead somewhere, and its lists are complete."""

import re
from importlib import import_module
from inspect import Parameter, signature
from urllib.parse import urlsplit

import pytest
import typer

import firesteel as fs
from firesteel import cli, compiler, importers, passes
from firesteel.cli.application import application
from tests.docs import pages


def text(topic):
    return (pages.ROOT / "docs" / f"{topic}.md").read_text()


def missing(names, page):
    """Those that are not a whole word in some span of code."""
    spans = " ".join(re.findall(r"`([^`\n]+)`", page))
    return [x for x in names if not re.search(rf"(?<![\w-]){re.escape(x)}(?![\w-])", spans)]


def keywords(function):
    parameters = signature(function).parameters.values()
    return [x.name for x in parameters if x.kind is Parameter.KEYWORD_ONLY]


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.stem)
def test_relative_links_and_anchors_resolve(page):
    broken = []
    for link in map(urlsplit, pages.links(page)):
        target = page.parent / link.path if link.path else page
        if not link.scheme:
            if not target.exists() or (
                link.fragment and link.fragment not in pages.anchors(target)
            ):
                broken.append(link.geturl())
    assert broken == []


def test_the_readme_has_every_page_in_its_table():
    table = pages.README.read_text().partition("\n## Documentation\n")[2]
    assert [page.name for page in pages.TOPICS if f"](docs/{page.name})" not in table] == []


def test_the_command_line_page_has_every_command_and_option():
    app = application()
    for name in cli.COMMANDS:
        app.command(name)(import_module(f"firesteel.cli.{name}").command)
    root = typer.main.get_command(app)
    # Of `--limits/--no-limits`, the one to know is that which changes the default.
    options = {
        spelling
        for command in (root, *root.commands.values())
        for parameter in command.params
        for spelling in parameter.secondary_opts or parameter.opts
        if spelling.startswith("-")
    }
    assert missing([*cli.COMMANDS, *sorted(options)], text("command-line")) == []


def test_the_page_on_building_has_every_keyword_option_and_pass():
    names = [*keywords(importers.read), *keywords(fs.read), *keywords(fs.build), "images"]
    names += [*signature(compiler.Options).parameters, *passes.NAMES]
    assert missing(names, text("building")) == []


@pytest.mark.parametrize(("topic", "name"), [("runtime", "load"), ("batching", "Batcher")])
def test_a_page_has_every_keyword(topic, name):
    assert missing(keywords(getattr(fs, name)), text(topic)) == []


def test_the_architecture_has_every_package():
    source = pages.ROOT / "src" / "firesteel"
    names = [path.stem for path in source.glob("[a-z]*.py")]
    names += [path.parent.name for path in source.glob("*/__init__.py")]
    assert missing(names, text("architecture")) == []
