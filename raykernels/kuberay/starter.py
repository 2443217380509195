"""The example file that `kube init` prints."""

STARTER = """\
# A Ray cluster for Jupyter kernels. An administrator runs `raykernels kube prepare FILE` once;
# then `raykernels kube up FILE` starts it, and `raykernels kube kernelspecs FILE` offers it to Jupyter.
name: kernels
namespace: ray
image: registry.example.org/raykernels-worker:latest  # yours, with Ray and raykernels[kuberay]
suspend_after: 4h  # with no cell, no open notebook and no job
# fault_tolerance: {backend: redis, address: "redis:6379"}  # so that kernels outlive the head's pod
# sandbox: bubblewrap  # for users who are kept apart, on machines with Linux before 6.12
managers: []       # who may run `kube up`: ServiceAccount/NAME, User/NAME, Group/NAME

head: {cpus: 2, memory: 8Gi}

groups:
  cpu:
    cpus: 8
    memory: 32Gi
    min: 1
    max: 10
  gpu:
    cpus: 8
    memory: 64Gi
    gpus: 1
    max: 4
    resources: {fast_disk: 1}  # custom resources
    pod:                       # Kubernetes' own syntax, merged into the pod template
      spec:
        nodeSelector: {kubernetes.io/arch: amd64}
  isolated:
    isolated: true  # each pod serves one kernel, and is then deleted
    cpus: 2
    memory: 8Gi
    min: 0          # pods kept ready
    max: 20

profiles:
  small:
    description: 1 CPU, 4 GiB
    resources: {CPU: 1, memory: 4Gi}
    max: {CPU: 4, memory: 16Gi}
  gpu:
    description: 1 GPU, 16 GiB
    resources: {CPU: 4, GPU: 1, memory: 16Gi}
  private:
    description: A pod of its own
    group: isolated
"""
