FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN python -m venv /opt/partywall && /opt/partywall/bin/pip install --no-cache-dir -c constraints.txt .

FROM python:3.11-slim
COPY --from=build /opt/partywall /opt/partywall
RUN useradd --uid 10001 --create-home --home-dir /var/lib/partywall partywall
ENV PATH=/opt/partywall/bin:$PATH
USER 10001
WORKDIR /var/lib/partywall
EXPOSE 8400
# The admin port has no TLS, whatever the policy says. Keep it if you change the command.
HEALTHCHECK CMD ["python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:9400/health', timeout=3)"]
ENTRYPOINT ["partywall"]
CMD ["serve", "/etc/partywall/policy.yaml", "--host", "0.0.0.0", "--admin-port", "9400"]
