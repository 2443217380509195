# Values for JupyterHub's Helm chart: users' servers get their kernels from the cluster `kernels` in the
# namespace `ray`, through the gateway in gateway.yaml. See docs/operators/deployment.md.
hub:
  services:
    raykernels:  # the chart makes its token, and keeps it in the Secret `hub`
      display: false
  loadRoles:
    raykernels:
      services: [raykernels]
      scopes: [read:servers, read:tokens, read:users:groups]

singleuser:
  image:
    name: registry.example.org/raykernels-lab
    tag: "1"
  cmd:
    - jupyterhub-singleuser
    - --ServerApp.kernel_spec_manager_class=raykernels.jupyter.profiles.ProfileKernelSpecManager
  # The kernels run elsewhere, so a server needs little.
  cpu: {guarantee: 0.1}
  memory: {guarantee: 512M, limit: 2G}
  extraEnv:
    RAYKERNELS_GATEWAY: http://raykernels-gateway:8888
  storage:
    homeMountPath: /home/ray
    # A container's own /dev/shm is 64 MB, too little for a local kernel's data loaders or an embedded Ray.
    extraVolumes:
      - name: shm
        emptyDir: {medium: Memory, sizeLimit: 1Gi}
    extraVolumeMounts:
      - {name: shm, mountPath: /dev/shm}
  networkPolicy:
    egress:
      - to:
          - podSelector:
              matchLabels: {app.kubernetes.io/name: raykernels-gateway}
        ports: [{port: 8888}]
      - to:
          - namespaceSelector:
              matchLabels: {kubernetes.io/metadata.name: ray}
            podSelector:
              matchLabels: {ray.io/cluster: kernels, ray.io/node-type: head}
        ports: [{port: 10070}]
