# Copy to .github/workflows/. The job fails on a leak, and also when the audit is inconclusive.
name: Cross-tenant audit
on:
  workflow_dispatch:
  schedule:
    - cron: "0 3 * * 1"
permissions:
  contents: read
  # For the upload to code scanning. A private repository needs both.
  security-events: write
  actions: read
jobs:
  audit:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: pip install "git+$PARTYWALL_GIT_URL"
        env:
          PARTYWALL_GIT_URL: ${{ vars.PARTYWALL_GIT_URL }}
      - run: partywall audit "$STAGING_URL" --authorized --out partywall-report
        env:
          STAGING_URL: ${{ vars.STAGING_URL }}
          PARTYWALL_VICTIM_KEY: ${{ secrets.PARTYWALL_VICTIM_KEY }}
          PARTYWALL_PROBER_KEY: ${{ secrets.PARTYWALL_PROBER_KEY }}
      - uses: actions/upload-artifact@v4
        if: always()
        with: {name: partywall-report, path: partywall-report}
      - uses: github/codeql-action/upload-sarif@v4
        # Also after a leak, but not if the audit could not run.
        if: always() && hashFiles('partywall-report/report.sarif') != ''
        with: {sarif_file: partywall-report/report.sarif, category: partywall}
