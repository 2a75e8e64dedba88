{{- /* A budget for a lone replica would either protect nothing or block every drain of its node. */}}
{{- if and .Values.podDisruptionBudget.enabled (gt (int .Values.replicas) 1) }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "leasegate.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "leasegate.labels" . }}
spec:
  maxUnavailable: {{ int .Values.podDisruptionBudget.maxUnavailable }}
  # While Redis is down no replica is ready, and that must not block a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ include "leasegate.labels" . }}
{{- end }}
