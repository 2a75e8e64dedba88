# Two replicas behind a balancer, with Redis and one MCP server. docs/operating/replicas.md says how to run it.
name: leasegate

x-gateway: &gateway
  build: .
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  stop_grace_period: 30s
  depends_on: [redis, everything]
  networks: [front, store, servers]
  environment:
    LEASEGATE_SECRET: ${LEASEGATE_SECRET:?set it in .env, to 32 or more random characters}
    REDIS_PASSWORD: ${REDIS_PASSWORD:?set it in .env}
    PUBLIC_URL: ${PUBLIC_URL:-http://127.0.0.1:8700}
    LISTEN: 0.0.0.0:8700
    STATE_DIR: /var/lib/leasegate/state
    REDIS_URL: redis://redis:6379
    SERVER_URL: http://everything:3001/mcp

services:
  gateway-1:
    <<: *gateway
    volumes: ["./deploy:/etc/leasegate:ro", "state-1:/var/lib/leasegate"]

  gateway-2:
    <<: *gateway
    volumes: ["./deploy:/etc/leasegate:ro", "state-2:/var/lib/leasegate"]

  balancer:
    image: nginx:stable-alpine
    restart: unless-stopped
    # nginx looks their addresses up once.
    depends_on:
      gateway-1: { condition: service_started, restart: true }
      gateway-2: { condition: service_started, restart: true }
    networks: [front]
    ports: ["127.0.0.1:8700:8700"]
    environment:
      LISTEN: "8700"
      # By default nginx shuns a replica for 10 s after a restart, and has none left for the next.
      REPLICAS: server gateway-1:8700 max_fails=0; server gateway-2:8700 max_fails=0;
    volumes: ["./deploy/nginx.conf:/etc/nginx/templates/default.conf.template:ro"]

  redis:
    image: redis:8-alpine
    restart: unless-stopped
    command: [redis-server, /etc/redis.conf, --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    networks: [store]
    volumes: ["./deploy/redis.conf:/etc/redis.conf:ro", "redis:/data"]

  everything:
    build:
      dockerfile_inline: |
        FROM node:22-alpine
        RUN npm install --global @modelcontextprotocol/server-everything@2026.8.31
        USER node
        CMD ["mcp-server-everything", "streamableHttp"]
    restart: unless-stopped
    networks: [servers]

networks:
  front:
  store: { internal: true }
  servers: { internal: true }

volumes:
  state-1:
  state-2:
  redis:
