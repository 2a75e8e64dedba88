{{- $name := include "leasegate.name" . }}
{{- $labels := include "leasegate.labels" . }}
{{- $scheme := empty .Values.tlsSecret | ternary "HTTP" "HTTPS" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ $labels }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ $labels }}
spec:
  replicas: {{ int .Values.replicas }}
  serviceName: {{ $name }}-replicas
  # A replica that is not ready must not keep the others from starting.
  podManagementPolicy: Parallel
  # Balancers must learn of a new replica before the next one is taken away.
  minReadySeconds: 10
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      annotations:
        checksum/config: {{ include "leasegate.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pause before the signal, the drain, and time to close the receipts.
      terminationGracePeriodSeconds: {{ add 5 .Values.drainSeconds 10 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        # Otherwise every mount opens the gateway's private files to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ $labels }}
      containers:
        - name: leasegate
          {{- with .Values.image }}
          image: "{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}"
          {{- end }}
          args: [serve]
          env:
            {{- /* Server-side apply refuses a name that is there twice, so `env` replaces these. */}}
            {{- $own := dict "LEASEGATE_CONFIG" "/etc/leasegate/config/leasegate.toml" "LEASEGATE_LOG_FORMAT" "json" "HOME" "/tmp" }}
            {{- range .Values.env }}{{ $own = omit $own .name }}{{ end }}
            {{- range $variable, $value := $own }}
            - { name: {{ $variable }}, value: {{ $value }} }
            {{- end }}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - { name: mcp, containerPort: 8700 }
            {{- if .Values.networkPolicy.admin }}
            - { name: admin, containerPort: 8701 }
            {{- end }}
          startupProbe:
            httpGet: { path: /healthz, port: mcp, scheme: {{ $scheme }} }
            periodSeconds: 2
            failureThreshold: 60
          # Not /readyz: a restart mends neither Redis nor a full disk.
          livenessProbe:
            httpGet: { path: /healthz, port: mcp, scheme: {{ $scheme }} }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: mcp, scheme: {{ $scheme }} }
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            # The gateway stops accepting at the signal, so the Service must drop it first.
            preStop:
              exec: { command: [sleep, "5"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          resources: {{ .Values.resources | default dict | toJson }}
          volumeMounts:
            - { name: state, mountPath: /var/lib/leasegate }
            - { name: tmp, mountPath: /tmp }
            - { name: config, mountPath: /etc/leasegate/config, readOnly: true }
            - { name: policies, mountPath: /etc/leasegate/policies, readOnly: true }
            - { name: secrets, mountPath: /etc/leasegate/secrets, readOnly: true }
            {{- if .Values.tlsSecret }}
            - { name: tls, mountPath: /etc/leasegate/tls, readOnly: true }
            {{- end }}
      volumes:
        - { name: tmp, emptyDir: { sizeLimit: 1Gi } }
        - { name: config, configMap: { name: {{ $name }} } }
        - { name: policies, configMap: { name: {{ $name }}-policies } }
        - { name: secrets, secret: { secretName: {{ quote .Values.existingSecret }}, defaultMode: 0440 } }
        {{- with .Values.tlsSecret }}
        - { name: tls, secret: { secretName: {{ quote . }}, defaultMode: 0440 } }
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ quote .Values.persistence.size }} }
