import re
from pathlib import Path

from setuptools import find_packages, setup

here = Path(__file__).parent
version = re.findall(r'^__version__ = "(.+)"', (here / "raykernels/__init__.py").read_text(), re.M)[0]

# Elsewhere, as on an Intel Mac, the package installs as a client.
has_ray_wheel = (
    "(sys_platform == 'linux' and (platform_machine == 'x86_64' or platform_machine == 'aarch64'))"
    " or (sys_platform == 'darwin' and platform_machine == 'arm64')"
    " or (sys_platform == 'win32' and platform_machine == 'AMD64' and python_version < '3.14')"
)

extras = {
    "lab": ["jupyterlab>=4.2", "nbclient>=0.10"],
    "gateway": ["jupyter_server>=2.14", "jupyterhub>=5"],
    "kuberay": ["lightkube>=1.0", "PyYAML>=6"],
    "s3": ["boto3>=1.34"],
    "bench": ["matplotlib>=3.9", "websocket-client"],
}
extras["test"] = [
    *(package for packages in extras.values() for package in packages),
    "bash_kernel",
    "beautifulsoup4",
    "configurable-http-proxy",
    "dask",
    "duckdb",
    "grimp",
    "hypothesis",
    "ipywidgets",
    "joblib",
    "jupyter_kernel_test",
    "pandas",
    "papermill",
    "playwright",
    "plotly",
    "polars",
    "pyarrow",
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
    "scikit-learn",
    "seaborn",
    "torch==2.13.0",
    "tqdm",
    "xarray",
]
extras["lint"] = ["import-linter", "mypy", "ruff", "types-psutil", "types-PyYAML"]

# The JupyterLab extension is committed as it is built, so that installing needs no Node.
prebuilt = here / "labextension/prebuilt"
data_files = [
    ("etc/jupyter/jupyter_server_config.d", ["labextension/raykernels.json"]),
    *(
        (f"share/jupyter/labextensions/raykernels/{file.parent.relative_to(prebuilt)}", [str(file.relative_to(here))])
        for file in sorted(prebuilt.rglob("*.js*"))
    ),
]

setup(
    name="raykernels",
    version=version,
    description="Jupyter kernels as named actors on a Ray cluster",
    long_description=(here / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=["raykernels", "raykernels.*"]),
    package_data={"raykernels": ["py.typed", "jupyter/logo.svg"]},
    data_files=data_files,
    install_requires=[
        f"ray[default,client]>=2.52; {has_ray_wheel}",
        "backports.zstd>=1.0; python_version < '3.14'",
        "click>=8.2.1",
        "cloudpickle>=3.0",
        "filelock>=3.12",
        "inotify_simple>=2; sys_platform == 'linux'",
        "ipykernel>=6.29",
        "jupyter_client>=8.6",
        "msgspec>=0.19",
        "packaging>=23",
        "pathspec>=1.0",
        "platformdirs>=4",
        "psutil>=6",
        "pyzmq>=26",
        "rich>=13",
        "threadpoolctl>=3.2",
        "tomli>=2; python_version < '3.11'",
        "tomli-w>=1.0",
        "uv>=0.13",
        "xxhash>=3.4",
    ],
    extras_require=extras,
    entry_points={
        "console_scripts": ["raykernels = raykernels.cli:main"],
        "raykernels.commands": ["kube = raykernels.kuberay.cli:kube"],
        "jupyter_client.kernel_provisioners": ["raykernels = raykernels.jupyter.provisioner:RayProvisioner"],
    },
)
