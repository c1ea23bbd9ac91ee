apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-watcher
  labels: &labels
    app.kubernetes.io/name: headrace-watcher
    app.kubernetes.io/part-of: headrace
spec:
  replicas: 2
  selector:
    matchLabels: *labels
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: *labels
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: headrace
          image: headrace-app:0.1.0
          args: [watch, orders]
          env:
            - {name: HEADRACE_CONFIG, value: /etc/headrace/headrace.yaml}
          envFrom:
            - secretRef: {name: headrace}
          ports:
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 512Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/headrace, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: headrace-config}
        - name: tmp
          emptyDir: {sizeLimit: 256Mi}
