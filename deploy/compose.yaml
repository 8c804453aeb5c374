# MODEL=/path/to/model.gguf CLINIC_KEY=... BLOG_KEY=... STORE_PASSWORD=... docker compose up --build
name: partywall
services:
  gateway:
    build: ..
    environment:
      CLINIC_KEY: ${CLINIC_KEY:?}
      BLOG_KEY: ${BLOG_KEY:?}
      PARTYWALL_STORE: redis://store:6379
      PARTYWALL_STORE_PASSWORD: ${STORE_PASSWORD:?}
    volumes: ["./policy.yaml:/etc/partywall/policy.yaml:ro"]
    ports: ["127.0.0.1:8400:8400"]
    networks: [tenants, private]
    depends_on: [engine, store]
    read_only: true
    cap_drop: [ALL]
    stop_grace_period: 70s
    restart: unless-stopped
  engine:
    image: ghcr.io/ggml-org/llama.cpp:server-b9222
    command: -m /model.gguf --host 0.0.0.0 --port 8080 -c 16384 -np 4 --cache-ram 0 --no-kv-unified --no-cache-idle-slots
    volumes: ["${MODEL:?}:/model.gguf:ro"]
    networks: [private]
    restart: unless-stopped
  store:
    image: valkey/valkey:9.1.0
    command: [valkey-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction, --requirepass, "${STORE_PASSWORD:?}"]
    volumes: ["ledger:/data"]
    networks: [private]
    restart: unless-stopped
networks:
  tenants:
  private:
    internal: true
volumes:
  ledger:
