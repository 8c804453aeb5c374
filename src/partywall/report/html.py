"""`report.html`: one file, with no script and nothing fetched."""

import jinja2
import msgspec

from partywall.audit.verdict import phrases, severity
from partywall.audit.verdict.findings import Report
from partywall.report import charts, glossary, wording

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("partywall.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_html(report: Report) -> bytes:
    settings = msgspec.structs.asdict(report.run.settings)
    page = TEMPLATES.get_template("report.html").render(
        report=report,
        settings=settings,
        wording=wording,
        charts=charts,
        phrases=phrases,
        glossary=glossary,
        scale=severity.SCALE,
    )
    return page.encode(errors="replace")
