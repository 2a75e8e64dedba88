{{- $name := include "leasegate.name" . }}
{{- $labels := include "leasegate.labels" . -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ $labels }}
  {{- $own := dict }}
  {{- if and .Values.tlsSecret .Values.ingress.enabled (eq .Values.ingress.controller "traefik") }}
  {{- $own = dict "traefik.ingress.kubernetes.io/service.serversscheme" "https" }}
  {{- end }}
  {{- with mergeOverwrite $own .Values.serviceAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  selector: {{ $labels }}
  ports:
    - { name: mcp, port: 8700, targetPort: mcp{{ if .Values.tlsSecret }}, appProtocol: https{{ end }} }
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-replicas
  namespace: {{ quote .Release.Namespace }}
  labels: {{ $labels }}
spec:
  clusterIP: None
  # A replica that is not ready is the one whose metrics matter.
  publishNotReadyAddresses: true
  selector: {{ $labels }}
  {{- if .Values.networkPolicy.admin }}
  ports:
    - { name: admin, port: 8701, targetPort: admin }
  {{- end }}
