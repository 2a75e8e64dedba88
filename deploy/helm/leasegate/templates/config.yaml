{{- /* New replicas start before the old one is replaced. Only Helm with a cluster can look this up. */}}
{{- if gt (int .Values.replicas) 1 }}
  {{- $installed := lookup "v1" "ConfigMap" .Release.Namespace (include "leasegate.name" .) | dig "data" "leasegate.toml" "" }}
  {{- if and $installed .Values.config.store (not (regexMatch "(?m)^\\[store\\]" $installed)) }}
    {{- fail "the installed gateway has the embedded store, so new replicas would serve without its revocations; first upgrade with --set replicas=1 --wait, which moves them to Redis" }}
  {{- end }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "leasegate.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "leasegate.labels" . }}
data:
  leasegate.toml: |
    {{- include "leasegate.config" . | trim | nindent 4 }}
---
# Apart, since a running gateway takes up a change of policy.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "leasegate.name" . }}-policies
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "leasegate.labels" . }}
data:
  {{- toYaml .Values.policies | nindent 2 }}
