"""A layer's name stays text wherever it is shown."""

import ast
import dataclasses
import html.parser
import json
import re
import unicodedata
from urllib.parse import unquote

import pytest
from lsprotocol import types
from markdown_it import MarkdownIt

from qdqlint import rules
from qdqlint.api import Comparison
from qdqlint.page.render import render
from qdqlint.page.subject import Subject
from qdqlint.report import Module
from qdqlint.server.markdown import escaped
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.outline import Outline
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.settings import Settings
from qdqlint.source.text import parsed
from tests.files.names import ODD_NAMES
from tests.files.savings import SCRIPT, Saving, saved, store
from tests.fixes.dialects import CONFIGS, report_for

pytestmark = pytest.mark.no_torch

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
each_name = pytest.mark.parametrize("name", ODD_NAMES, ids=range(len(ODD_NAMES)))


def shown(name):
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in name)


def controls(text):
    return {each for each in text if unicodedata.category(each) in ("Cc", "Cf", "Zl")}


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def report_with(name):
    return report_for(CONFIGS["x86"], SCRIPT, (name, "head"))


@each_name
def test_on_the_command_line(project, qdqlint, monkeypatch, name):
    def check(layer, format):
        saved(project, Saving(), (layer, "head"))
        return qdqlint("check", "quantize.py", "--format", format)[1]

    assert check(name, "text") == check("NAME", "text").replace("NAME", shown(name))
    assert json.loads(check(name, "json"))["diagnostics"][0]["layers"] == [name]

    annotation, other = check(name, "github").splitlines()
    assert (annotation[:10], other[:10], controls(annotation)) == ("::warning ", "::warning ", set())
    assert unquote(annotation.split("::", 2)[2]).startswith(f"{shown(name)}: 5.0 dB")

    result = json.loads(check(name, "sarif"))["runs"][0]["results"][0]
    assert result["locations"][0]["logicalLocations"] == [{"fullyQualifiedName": name}]
    unescaped = re.sub(r"\\[][]|{{|}}", "", result["message"]["text"])
    assert not re.search(r"[{}]|\[[^][]*\]\(.*\)", unescaped), "a placeholder or a link"

    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    coloured = check(name, "text")
    assert shown(name) in coloured
    assert controls(re.sub(r"\x1b\[[\d;]*m", "", coloured)) == {"\n"}


@pytest.mark.parametrize(
    ("name", "written"),
    [("heads[0]", "heads[0]"), ("a\\[b] {0}", "a\\[b] {{0}}"), ("heads[0](1)", "heads\\[0\\](1)")],
)
def test_sarif_escapes_only_brackets_that_would_make_a_link(project, qdqlint, name, written):
    saved(project, Saving(), (name, "head"))
    document = json.loads(qdqlint("check", "quantize.py", "--format", "sarif")[1])
    assert document["runs"][0]["results"][0]["message"]["text"].startswith(f"{written}: 5.0 dB")


async def test_in_the_editor(project, start_editor):
    editor = await start_editor()

    async def features(index, name):
        file = f"{index}.py"
        text = SCRIPT + 'class Net:\n    model.get_submodule("")\n'
        path = str(project.write(file, text))
        report = report_for(CONFIGS["x86"], text, (name, "head"), path)
        (run,) = report.conversions
        root = Module("", "Net()", class_body=dataclasses.replace(run.location, line=7))
        store(project, file, dataclasses.replace(report, runs=(dataclasses.replace(run, tree=(root,)),)))
        editor.open(file)
        diagnostic = (await editor.until(lambda: editor.diagnostics(file)))[0]
        params = types.CompletionParams(editor.document(file), types.Position(6, 25))
        item = (await editor.client.text_document_completion_async(params))[0]
        assert [ast.literal_eval(each + item.text_edit.new_text + each) for each in "'\""] == [name, name]
        titles = [
            *(each.title for each in await editor.actions(file, diagnostic.range)),
            *(each.command.title.replace("\\$(", "$(") for each in await editor.lenses(file)),
        ]
        assert sum(shown(name) in each for each in titles) >= 3
        return Page(MARKDOWN.render(await editor.hover(file, 0))), diagnostic.message

    plain_hover, plain_message = await features("plain", "NAME")
    for index, name in enumerate(ODD_NAMES):
        hover, message = await features(index, name)
        assert hover.tags == plain_hover.tags
        assert hover.texts.count(shown(name)) == plain_hover.texts.count("NAME") == 2
        assert message == plain_message.replace("NAME", shown(name))


@pytest.mark.parametrize("text", [*ODD_NAMES, "1. a", "2) b", "+ c", "---", "    d", "# e", "> f"])
def test_a_paragraph_of_markdown(text):
    page = Page(MARKDOWN.render(escaped(text)))
    assert (page.tags, page.texts[0]) == (["p"], shown(text).strip())
    assert not re.search(r"www\.|[^\\]://|[^\\]@", escaped(text))  # GitHub's flavour links these.


@each_name
def test_in_the_report_and_in_a_comparison(name):
    def pages(report):
        view = DiagnosisView(Diagnosis(report, Settings()), lambda path: parsed(SCRIPT))
        comparison = Comparison(report.conversions[0], tuple(rules.check(report, Settings())))
        return Page(render(Subject(view))), Page(comparison._repr_html_()), repr(comparison)

    (page, table, text), (plain_page, plain_table, plain_text) = map(pages, map(report_with, (name, "NAME")))
    assert (page.tags, table.tags) == (plain_page.tags, plain_table.tags)
    (data,) = (json.loads(each) for each in page.texts if each.startswith('{"version"'))
    assert data["runs"][0]["layers"][0]["name"] == name
    assert table.texts == [each.replace("NAME", shown(name)) for each in plain_table.texts]
    assert (text.count("\n"), controls(text)) == (plain_text.count("\n"), {"\n"})


@each_name
def test_in_an_outline(tmp_path, name):
    name = name.replace(".", "")
    run = dataclasses.replace(report_with(name).conversions[0], tree=(Module("", "Net()"),))
    outline = Outline(str(tmp_path / "Net.qdqlint"), 0, run)
    outline.write()
    span = outline.span(name)
    line = (tmp_path / "Net.qdqlint").read_text(encoding="utf-8").splitlines()[span.start.line - 1]
    assert line[span.start.column : span.end.column] == shown(name)
