{{- $ingress := .Values.ingress }}
{{- if $ingress.enabled }}
{{- if not $ingress.host }}{{ fail "ingress.host is empty; set it to the name that clients call" }}{{ end }}
{{- if not $ingress.tlsSecret }}{{ fail "ingress.tlsSecret is empty; without a certificate, clients would send their tokens in clear" }}{{ end }}
{{- if not $ingress.className }}{{ fail "ingress.className is empty; `kubectl get ingressclass` lists the classes" }}{{ end }}
{{- if not $ingress.controller }}{{ fail "ingress.controller is empty; set it to traefik or ingress-nginx, or to other and write the annotations yourself" }}{{ end }}
{{- if not .Values.networkPolicy.clients }}{{ fail "networkPolicy.clients is empty, so the ingress controller could not reach the gateway; add the controller's pods" }}{{ end }}
{{- $transport := "traefik.ingress.kubernetes.io/service.serverstransport" }}
{{- if and .Values.tlsSecret (eq $ingress.controller "traefik") (not (get .Values.serviceAnnotations $transport)) }}
  {{- fail (printf "Traefik would check the certificate of tlsSecret against a pod's address; name a ServersTransport in serviceAnnotations, under %s" $transport) }}
{{- end }}
{{- $own := include "leasegate.ingressAnnotations" . | fromYaml -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "leasegate.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "leasegate.labels" . }}
  {{- with mergeOverwrite $own $ingress.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  ingressClassName: {{ quote $ingress.className }}
  tls:
    - hosts: [{{ quote $ingress.host }}]
      secretName: {{ quote $ingress.tlsSecret }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          # The whole host, since OAuth clients read /.well-known. The admin port is not in this Service.
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "leasegate.name" . }}
                port: { name: mcp }
{{- end }}

{{- define "leasegate.ingressAnnotations" -}}
{{- if eq .Values.ingress.controller "traefik" }}
# spec.tls only picks the certificate. Without this, the route is served over plain HTTP too.
traefik.ingress.kubernetes.io/router.tls: "true"
{{- else if eq .Values.ingress.controller "ingress-nginx" }}
nginx.ingress.kubernetes.io/force-ssl-redirect: "true"
nginx.ingress.kubernetes.io/backend-protocol: {{ empty .Values.tlsSecret | ternary "HTTP" "HTTPS" }}
nginx.ingress.kubernetes.io/proxy-buffering: "off"
# The body passes straight through, and the gateway applies its own `request_size`.
nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
nginx.ingress.kubernetes.io/proxy-body-size: "0"
# A call that is not streamed is silent until its result.
nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
# Without `non_idempotent`, a POST that one replica got is never sent to another.
nginx.ingress.kubernetes.io/proxy-next-upstream: error timeout
{{- end }}
{{- end }}
