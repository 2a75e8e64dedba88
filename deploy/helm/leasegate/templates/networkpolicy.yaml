{{- $name := include "leasegate.name" . }}
{{- $labels := include "leasegate.labels" . }}
{{- $here := dict "namespace" .Release.Namespace }}
{{- $net := .Values.networkPolicy -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ $labels }}
spec:
  podSelector:
    matchLabels: {{ $labels }}
  policyTypes: [Ingress, Egress]
  {{- /* A rule without peers would admit everyone, so it is left out. */}}
  ingress:
    {{- if .Values.config.store }}
    # The replicas call each other, so that an audit covers them all.
    - from: [{ podSelector: { matchLabels: {{ $labels }} } }]
      ports: [{ port: 8700 }]
    {{- end }}
    {{- with $net.clients }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{ port: 8700 }]
    {{- end }}
    {{- with $net.admin }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{ port: 8701 }]
    {{- end }}
    {{- range $upstream, $server := $net.servers }}
    {{- if dig "upstreams" $upstream "permits" false $.Values.config }}
    # For its commits and nested calls.
    - from:
        - {{ include "leasegate.peer" (merge dict $server $here) | indent 10 | trim }}
      ports: [{ port: 8700 }]
    {{- end }}
    {{- end }}
  egress:
    - to: {{- toYaml $net.dns | nindent 8 }}
      ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
    {{- if .Values.config.store }}
    - to: [{ podSelector: { matchLabels: {{ $labels }} } }]
      ports: [{ port: 8700 }]
    {{- end }}
    {{- range $net.servers }}
    - to:
        - {{ include "leasegate.peer" (merge dict . $here) | indent 10 | trim }}
      ports: [{ port: {{ int .port }} }]
    {{- end }}
    {{- with $net.egress }}{{ toYaml . | nindent 4 }}{{ end }}
{{- range $upstream, $server := $net.servers }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- /* An upstream's name need not be a valid one here, and a namesake of the release may guard the same namespace. */}}
  name: {{ $name }}-{{ regexReplaceAll "[^a-z0-9]" (lower $upstream) "-" }}-{{ printf "%s/%s" $.Release.Namespace $upstream | sha256sum | trunc 6 }}
  namespace: {{ $server.namespace | default $.Release.Namespace | quote }}
  labels: {{ $labels }}
spec:
  podSelector:
    matchLabels: {{ toJson $server.podLabels }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - {{ include "leasegate.peer" (merge (dict "podLabels" (fromJson $labels)) $here) | indent 10 | trim }}
      ports: [{ port: {{ int $server.port }} }]
{{- end }}
