# Set MODEL (a folder), PARTYWALL_SECRET, CLINIC_KEY and BLOG_KEY. Then, once for each model and GPU:
#   docker compose up -d --wait engine
#   docker compose run --rm --user "$(id -u)" -v "$PWD:/edit" gateway calibrate /edit/policy.yaml --write --authorized
#   docker compose up -d
name: partywall-vllm
services:
  gateway:
    build: ../..
    environment:
      PARTYWALL_SECRET: ${PARTYWALL_SECRET:?}
      CLINIC_KEY: ${CLINIC_KEY:?}
      BLOG_KEY: ${BLOG_KEY:?}
    volumes: [".:/etc/partywall:ro", "ledger:/var/lib/partywall"]
    ports: ["127.0.0.1:8400:8400"]
    networks: [tenants, private]
    depends_on: [engine]
    read_only: true
    cap_drop: [ALL]
    stop_grace_period: 70s
    restart: unless-stopped
  engine:
    build: {context: ../.., dockerfile: deploy/vllm/Dockerfile}
    command: /model --served-model-name main --scheduler-cls partywall.vllm.Scheduler --enable-prompt-tokens-details
    environment:
      PARTYWALL_SECRET: ${PARTYWALL_SECRET:?}
      PARTYWALL_CONTROL: 0.0.0.0:8001
    volumes: ["${MODEL:?}:/model:ro"]
    # Neither its port nor the control port is published, and only the gateway is on its network.
    networks: [private]
    gpus: all
    shm_size: 8g
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health', timeout=3)"]
      start_period: 20m
    restart: unless-stopped
networks:
  tenants:
  private:
    internal: true
volumes:
  ledger:
