import json
from enum import StrEnum

import typer


class Document(StrEnum):
    report = "report"
    policy = "policy"


def schema(document: Document) -> None:
    """Print the JSON Schema of report.json or of the policy."""
    from partywall.policy.schema import policy_schema
    from partywall.report.files import report_schema

    typer.echo(json.dumps(report_schema() if document is Document.report else policy_schema(), indent=2))
