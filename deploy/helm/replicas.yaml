# On top of one-replica.yaml: three replicas on Redis, TLS, metrics, and a server in another namespace.
replicas: 3
podDisruptionBudget:
  maxUnavailable: 1

tlsSecret: leasegate-tls
# Your ServersTransport `leasegate` in the namespace `mcp`, with that certificate's name and authority.
serviceAnnotations:
  traefik.ingress.kubernetes.io/service.serverstransport: mcp-leasegate@kubernetescrd

config:
  store:
    redis: redis://redis:6379
    password: ${file:../secrets/redis-password}
  operators:
    - name: prometheus
      role: viewer
      key: ${file:../secrets/metrics-key}
  # For the cluster's log collector.
  sinks:
    - url: stdout
  upstreams:
    reports:
      url: http://reports.tools:8080/mcp
      permits: true

networkPolicy:
  admin:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }
      podSelector:
        matchLabels: { app.kubernetes.io/name: prometheus }
  servers:
    reports:
      namespace: tools
      podLabels: { app: reports }
      port: 8080
    # A lone Redis is guarded like a server. One with replicas or Sentinels goes under `egress`.
    redis:
      podLabels: { app: redis }
      port: 6379
