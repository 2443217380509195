# The gateway, for JupyterHub's namespace. It needs the Secret raykernels-gateway: see docs/operators/deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: raykernels-gateway
spec:
  replicas: 1
  strategy: {type: Recreate}  # two gateways would take a kernel's link from each other
  selector:
    matchLabels: {app.kubernetes.io/name: raykernels-gateway}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: raykernels-gateway
        hub.jupyter.org/network-access-hub: "true"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # the Service below would otherwise set RAYKERNELS_GATEWAY_* variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 100
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: registry.example.org/raykernels-lab:1
          command: [raykernels, gateway, --auth=hub, --ip=0.0.0.0, --plain-http, --token-file=/etc/raykernels/token]
          env:
            - name: JUPYTERHUB_API_URL
              value: http://hub:8081/hub/api
            - name: JUPYTERHUB_API_TOKEN
              valueFrom:
                secretKeyRef: {name: hub, key: hub.services.raykernels.apiToken}
          ports: [{containerPort: 8888}]
          readinessProbe:
            httpGet: {path: /health, port: 8888}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /etc/raykernels, readOnly: true}
      volumes:
        - name: token
          secret: {secretName: raykernels-gateway, defaultMode: 288}  # 0440
---
apiVersion: v1
kind: Service
metadata:
  name: raykernels-gateway
spec:
  selector: {app.kubernetes.io/name: raykernels-gateway}
  ports: [{port: 8888}]
