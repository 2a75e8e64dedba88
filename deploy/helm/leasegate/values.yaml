# docs/operating/deployment.md is the manual, and ../one-replica.yaml a whole example.

# Build it from the Dockerfile. A digest wins over the tag, which defaults to the chart's appVersion.
image:
  repository: leasegate
  tag: ""
  digest: ""
  pullSecrets: []

# More than one takes `config.store`.
replicas: 1

# Needs the key `secret`. Each key is a file: "${file:../secrets/KEY}" in `config`.
existingSecret: leasegate

# A kubernetes.io/tls Secret. Without one, the Service speaks plain HTTP.
tlsSecret: ""

# leasegate.toml. The chart sets listen, state_dir, secret, tls, admin, policy.dir and limits.drain_time.
config: {}

# Cedar files, and entities.json, by name. With none, nothing is allowed, unless `config.policy.authzen` decides.
policies: {}

drainSeconds: 20

# The gateway answers to each name of its Service, down to NAME.NAMESPACE.svc.CLUSTER_DOMAIN.
clusterDomain: cluster.local

# Publishes port 8700 over HTTPS, and never the admin port. Every key but `annotations` is then required.
ingress:
  enabled: false
  className: ""
  # traefik or ingress-nginx, for which the chart writes the annotations, or other.
  controller: ""
  # `config.public_url` becomes https://HOST.
  host: ""
  # A kubernetes.io/tls Secret for the host.
  tlsSecret: ""
  # These win over the chart's own.
  annotations: {}

# How many replicas a node drain may take down at once. With one replica there is no budget.
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  # Peers that may call the gateway, such as the ingress controller. With none, nobody can.
  clients: []
  # Peers that may reach the admin port, which has TLS with tlsSecret. With none, it listens on loopback.
  admin: []
  # By upstream, the pods that only the gateway may reach: { podLabels, port, namespace }.
  servers: {}
  # Upstreams outside the cluster, which no NetworkPolicy can guard.
  external: []
  # Rules for all else that the gateway calls: Redis, issuers, external upstreams, a collector.
  egress: []
  dns:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: kube-system }
      podSelector:
        matchLabels: { k8s-app: kube-dns }

# For each replica. The receipts may fill four fifths of it, unless `config.receipts.max_size` is set.
# Kubernetes refuses an upgrade that changes either key.
persistence:
  size: 16Gi
  storageClass: ""

resources:
  requests: { cpu: 100m, memory: 256Mi }
  limits: { memory: 1Gi }

env: []
podAnnotations: {}
serviceAnnotations: {}
nodeSelector: {}
tolerations: []
