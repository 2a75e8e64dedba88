# One replica with the embedded store, behind Traefik, in front of a server in the same namespace.
config:
  upstreams:
    docs:
      url: http://docs:3001/mcp
      tools:
        "get_*": { effect: read }
        update: { effect: write, concurrency: 4 }

policies:
  main.cedar: |
    permit (principal, action in [Action::"read", Action::"disclose"], resource);
    permit (principal in Group::"writers", action == Action::"write", resource);

ingress:
  enabled: true
  className: traefik
  controller: traefik
  host: mcp.example.com
  tlsSecret: mcp-example-com

networkPolicy:
  # The namespace of the ingress controller.
  clients:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: ingress }
  servers:
    docs:
      podLabels: { app: docs }
      port: 3001
