"""The commands, policies, code and links in the docs are the product's own."""

import json
import re
import shlex
from pathlib import Path

import jsonschema
import pytest
import typer.main
from pydantic import BaseModel
from ruamel.yaml import YAML

from partywall.cli import app
from partywall.gateway.request.lifecycle import NEXT, STOPPED_BY
from partywall.policy import rules, schema
from partywall.policy.loading import load_policy
from partywall.report.files import report_schema
from tools import channel_table, field_table

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
COMMANDS = typer.main.get_command(app).commands
COMMANDS |= {f"keys {name}": command for name, command in COMMANDS["keys"].commands.items()}


def blocks(language):
    return [code for page in PAGES for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


@pytest.mark.parametrize(
    "line", [line for code in blocks("sh") for line in code.splitlines() if line.startswith("partywall ")]
)
def test_commands_parse(line):
    _, name, *arguments = shlex.split(line, comments=True)
    if name == "keys":
        name = f"keys {arguments.pop(0)}"
    assert COMMANDS[name].make_context(name, arguments).params


def test_every_flag_that_the_docs_name_exists():
    flags = {flag for command in COMMANDS.values() for p in command.params for flag in (*p.opts, *p.secondary_opts)}
    pages = [page for page in PAGES if page.name not in ("engines.md", "benchmarks.md", "shares.md", "CHANGELOG.md")]
    assert {flag for page in pages for flag in re.findall(r"`(--[a-z-]+)", page.read_text())} <= flags


@pytest.mark.parametrize(
    "text",
    [*blocks("yaml"), *(path.read_text() for path in ROOT.glob("deploy/**/policy.yaml"))],
    ids=lambda text: str(len(text)),
)
def test_policies_load_and_fit_the_schema(text, tmp_path):
    (tmp_path / "policy.yaml").write_text(text)
    assert load_policy(tmp_path / "policy.yaml").tenants["clinic"].sensitive
    jsonschema.validate(YAML(typ="safe").load(text), schema.policy_schema())


def test_the_python_example_runs(capsys):
    (code,) = blocks("python")
    exec(code, {})
    assert float(capsys.readouterr().out) > 0


def test_the_reference_names_every_key():
    reference = (ROOT / "docs/policy.md").read_text()
    models = [value for module in (rules, schema) for value in vars(module).values() if isinstance(value, type)]
    keys = {
        key for model in models if issubclass(model, BaseModel) and model is not BaseModel for key in model.model_fields
    }
    assert {key for key in keys if not re.search(rf"[`{{ ]{key}[`:,}}]", reference)} == set()


def test_the_published_schemas_are_current():
    assert json.loads((ROOT / "docs/report.schema.json").read_text()) == json.loads(json.dumps(report_schema()))
    assert json.loads((ROOT / "docs/policy.schema.json").read_text()) == schema.policy_schema()


def test_the_architecture_page_has_the_codes_own_states_and_files():
    page = (ROOT / "docs/architecture.md").read_text()
    assert set(re.findall(r"(\w+) --> (\w+)", page)) == {(state, to) for state in NEXT for to in NEXT[state]}
    rows = {
        state: set(re.findall(r"`(\w+)`", causes)) for state, causes in re.findall(r"\| `(\w+)` \|.*\|(.*)\|", page)
    }
    assert rows | {"closed": set()} == STOPPED_BY
    source = ROOT / "src/partywall"
    folders = [ROOT, ROOT / "tests", source, *(source / name for name in ("gateway", "controls/shares", "vllm"))]
    for folder in (source / "controls/shares", source / "vllm"):
        names = {str(path.relative_to(folder)) for path in folder.rglob("*.py")}
        unnamed = {name for name in names if f"`{name}`" not in page and not name.endswith("__init__.py")}
        assert unnamed <= {"metrics.py", "statistics.py"}
    assert [path for path in re.findall(r"`([\w/]+\.py)`", page) if not any((f / path).exists() for f in folders)] == []


def test_the_code_that_shares_rest_on_is_as_short_as_the_architecture_page_says():
    page, source = (ROOT / "docs/architecture.md").read_text(), ROOT / "src/partywall"
    tables = page.partition("## The code that shares rest on")[2].partition("###")[0].split("| File in `")[1:]
    paths = [
        next(path for path in (source / table.partition("`")[0] / name, source / name) if path.exists())
        for table in tables
        for name in re.findall(r"`([\w/]+\.py)`", table)
    ]
    assert 3000 < sum(len(path.read_text().splitlines()) for path in paths) < 4150


def test_the_manual_is_short():
    manual = [ROOT / "README.md", *(page for page in ROOT.glob("docs/*.md") if page.name != "fields.md")]
    assert len(manual) <= 15
    assert sum(len(page.read_text().split()) for page in manual) <= 25_000


def test_the_table_of_fields_is_current():
    assert (ROOT / "docs/fields.md").read_text() == field_table.page()


def test_the_threat_model_has_the_channels_and_states_that_check_prints():
    assert channel_table.table() in (ROOT / "docs/threat-model.md").read_text()


def test_links_lead_somewhere():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())]
    assert [link for link in links if not link.exists()] == []


def test_links_to_sections_lead_to_them():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([\w/.-]*)#([^)]+)", page.read_text())]
    assert [link for link in links if link[2] not in anchors(link[0].parent / (link[1] or link[0].name))] == []
