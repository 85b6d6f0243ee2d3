"""The packages that matter, and the versions of them that work together."""

from collections.abc import Iterator

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from muster.diagnostics.report import Finding, NodeReport, Package, error, warning

MUSTER = "muster-launch"
# The same as in pyproject.toml, which a checkout on PYTHONPATH has no metadata to read from.
REQUIRED = {
    "torch": "2.11",
    "ray": "2.61",
    "tiktoken": "0.9",
    "tokenizers": "0.22",
    "pyzmq": "26",
    "nvidia-ml-py": "12.535",
    "msgspec": "0.19",
    "psutil": "6.0",
    "py-spy": "0.4",
    "numpy": "1.26",
    "safetensors": "0.5",
    "huggingface-hub": "1.0",
    "starlette": "0.40",
    "uvicorn": "0.34",
    "prometheus-client": "0.20",
    "jinja2": "3.1",
    "pyyaml": "6.0",
    "packaging": "24",
    "aiohttp": "3.10",
    "click": "8.2",
    "rich": "13.9",
    "llguidance": "1.9",
    "uvloop": "0.21",
    "yarl": "1.12",
    "pillow": "11",
    "referencing": "0.35",
}
NCCL = ("nvidia-nccl-cu12", "nvidia-nccl-cu13")
KERNELS = {  # each with the attention backend that uses it
    "sglang-kernel": "sgl-kernel",
    "sgl-kernel": "sgl-kernel",
    "sgl-deep-gemm": "sgl-kernel",
    "flashinfer-python": "flashinfer",
}
OPTIONAL = ("triton", "transformers", "llguidance", *KERNELS, *NCCL, "pynvml")
FOUNDATIONS = ("torch", "triton", *NCCL)  # native code is built against these

# Wheels that link against torch's C++ interface, which changes with each minor release, and do not declare it.
_BUILT_FOR = {
    ("sgl-kernel", "0.3.21"): "==2.9.*",
    ("sglang-kernel", "0.4.2"): "==2.11.*",
    ("sglang-kernel", "0.4.6"): "==2.13.*",
    ("sgl-deep-gemm", "0.1.0"): "==2.11.*",
}
# Pairs of distributions that install the same module: the one to keep, then the other.
_RIVALS = (("sglang-kernel", "sgl-kernel"), NCCL[::-1])


def satisfies(version: str, specifier: str) -> bool:
    """A version that cannot be read is given the benefit of the doubt, and a nightly counts as its release."""
    try:
        parsed = Version(version)
        return any(SpecifierSet(specifier).contains(each, prereleases=True) for each in (parsed, parsed.base_version))
    except (InvalidVersion, InvalidSpecifier):
        return True


def conflicts(packages: dict[str, Package]) -> Iterator[tuple[str, str, str]]:
    """Each package whose need is unmet, with what it needs and the specifier."""
    for name, package in packages.items():
        release = ".".join(package.version.partition("+")[0].split(".")[:3])
        known = {"torch": _BUILT_FOR[name, release]} if (name, release) in _BUILT_FOR else {}
        for needed, specifier in (package.needs | known).items():
            if needed in packages and not satisfies(packages[needed].version, specifier):
                yield name, needed, specifier


def check_packages(node: NodeReport) -> Iterator[Finding]:
    packages = node.packages
    for name, oldest in REQUIRED.items():
        fix = f"pip install '{name}>={oldest}'"
        if name not in packages:
            if not (name == "nvidia-ml-py" and "pynvml" in packages):
                yield error(node.name, "packages", f"{name} is not installed", fix)
        elif not satisfies(packages[name].version, f">={oldest}"):
            yield error(node.name, "packages", f"{name} {packages[name].version} is older than {oldest}", fix)
    for name, needed, specifier in conflicts(packages):
        pair = f"{name} {packages[name].version} is built for {needed}{specifier}, not {packages[needed].version}"
        if name in KERNELS:
            fix = f"install the {name} release that is built for this {needed}, or pip uninstall {name}"
            yield error(node.name, "packages", pair, fix)
        else:
            yield warning(node.name, "packages", pair, f"unless that is on purpose, pip install '{needed}{specifier}'")
    for kept, other in _RIVALS:
        if kept in packages and other in packages:
            fix = "pip uninstall both, then install the one that matches torch"
            yield warning(node.name, "packages", f"{kept} and {other} overwrite each other's files", fix)
