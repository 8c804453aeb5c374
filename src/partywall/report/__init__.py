"""Show a report: in the terminal, and as JSON, HTML, JUnit and SARIF."""
