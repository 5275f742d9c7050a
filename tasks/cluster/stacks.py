"""Naming the stack that a cluster's hosts have, and holding a configured name against it."""

import re
from collections.abc import Iterator, Mapping

from opledger.collectors.launch.hosts import Host
from opledger.collectors.operators.engine import TESTED_RELEASES
from opledger.core.errors import OpledgerError
from opledger.core.finding import Finding
from opledger.core.hardware import may_be, misfit, names_for_chip
from opledger.core.stack import Stack
from opledger.tasks.cluster.hosts import Facts
from opledger.tasks.config import ClusterConfig


class StackMismatch(OpledgerError):
    """The hosts do not have the stack that their numbers would be filed under."""


def agreed_stack(target: ClusterConfig, answers: Mapping[Host, Facts]) -> Stack:
    """The stack to file the cluster's times under. Raises StackMismatch unless every host has it."""
    facts = next(iter(answers.values()))
    stack = detected_stack(facts)
    for host, answer in answers.items():
        if answer.get("mixed"):
            raise StackMismatch(f"{target.name} mixes {answer['chip']} on {host.name}; split it into clusters")
        for first, other in zip(_identity(facts), _identity(answer), strict=True):
            if first != other:
                raise StackMismatch(f"{target.name} mixes {first} with {other} on {host.name}; split it into clusters")
    if target.cluster.stack:
        _check_configured_stack(named := Stack.parse(target.cluster.stack), stack, facts, target.name)
        return named
    if untagged := _untagged(facts):
        example = f"{stack.device}/{stack.framework}/vllmX.Y.Z_{stack.version.partition('_')[2]}"
        raise StackMismatch(
            f"{target.name} has {untagged}, a version that names no release; "
            f"give the cluster a `stack` that says which it is closest to, such as {example}"
        )
    if target.cluster.engine and not _is_tested(stack):
        raise StackMismatch(
            f"{target.name} has vLLM {stack.versions['vllm']}, and opledger has been run only with "
            f"{' and '.join(TESTED_RELEASES)}; to try it anyway, name its stack: --stack {stack}"
        )
    return stack


def stack_doubts(target: ClusterConfig, stack: Stack, facts: Facts) -> Iterator[Finding]:
    """The warnings about how well the stack's name describes what is measured."""

    def doubt(check: str, message: str) -> Finding:
        return Finding(check, "warning", message, target.name)

    detected, chip = detected_stack(facts), facts["chip"]
    if target.cluster.engine and not _is_tested(detected):
        release = detected.versions["vllm"]
        yield doubt("engine", f"opledger has not been run with vLLM {release}; `validate --model` tests it")
    if stack.framework == "vllm" and not target.cluster.engine:
        message = "the stack is named for vLLM, but the times are not those of its kernels; give --engine vllm"
        yield doubt("engine", message)
    if untagged := _untagged(facts):
        yield doubt("stack", f"has {untagged}, which names no release, so nothing confirms the stack's version")
    if cause := facts.get("unseen_npu"):
        yield doubt("npu", f"has an NPU that torch cannot see, so its {stack.kind} is used instead: {cause}")
    if stack.device not in (detected.device, *names_for_chip(chip)):
        message = f"times are filed under the configured name {stack.device}, and the device calls itself {chip}"
        yield doubt("stack", message)
    elif difference := misfit(stack.device, chip, chosen=bool(target.cluster.stack)):
        yield doubt("chip", f"{difference}; the cluster's `stack` can name another device, or one of your own")


def detected_stack(facts: Facts) -> Stack:
    libraries = facts["libraries"]
    chip = re.sub(r"[^A-Za-z0-9]+", "_", re.sub(r"\((R|TM)\)|\bCPU\b|@.*", "", facts["chip"])).strip("_")
    version = f"torch{_release(libraries['torch'], 3)}"
    if facts["kind"] != "npu":
        if engine := facts.get("engine"):
            version = f"{engine}{_release(libraries[engine], 3)}_{version}"
        if facts["kind"] == "cpu":
            return Stack(f"CPU_{chip}", engine or "pytorch", version)
        return Stack(chip, engine or "pytorch", f"{version}_cuda{libraries['cuda']}")
    if not libraries["cann"]:
        raise StackMismatch(
            "CANN's version cannot be read; source the toolkit's set_env.sh through the cluster's `prefix`"
        )
    device = next(iter(names_for_chip(facts["chip"])), chip)
    version += f"_cann{_release(libraries['cann'], 2)}"
    if "vllm-ascend" not in libraries:
        return Stack(device, "torch_npu", version)
    return Stack(device, "vllm_ascend", f"vllm{_release(libraries['vllm-ascend'], 3)}_{version}")


def _identity(facts: Facts) -> tuple[str, str, str]:
    """What hosts must share. The stack alone may stand for chips of different clocks, or builds between releases."""
    chip = facts["chip"] if facts["kind"] == "npu" else ""
    return str(detected_stack(facts)), chip, _untagged(facts) or "a release"


def _is_tested(stack: Stack) -> bool:
    return _release(stack.versions.get("vllm", ""), 2) in TESTED_RELEASES


def _release(version: str, parts: int) -> str:
    """The first parts of a version's leading numbers. Those of a suffix such as rc1 or dev2743 are not among them."""
    numbers = re.search(r"\d+(\.\d+)*", version)
    return ".".join(numbers[0].split(".")[:parts]) if numbers else ""


def _untagged(facts: Facts) -> str:
    """The package that gives the stack its vLLM version, with that version, if it was built between releases."""
    package = "vllm-ascend" if facts["kind"] == "npu" else facts.get("engine", "")
    version = facts["libraries"].get(package, "")
    return f"{package} {version}" if re.search(r"dev|^0\.0\b", version.partition("+")[0]) else ""


def _check_configured_stack(named: Stack, detected: Stack, facts: Facts, cluster: str) -> None:
    """Raises StackMismatch unless the configured stack name describes what the probe found.

    The name may give fewer digits of a version, leave a component out, or use another name for the same chip.
    """
    libraries = facts["libraries"] | {
        "vllm": facts["libraries"].get("vllm-ascend") or facts["libraries"].get("vllm", "")
    }
    # A virtual machine may name its CPU only vaguely, and an NPU's name does not say which board it is on.
    own_name = facts["kind"] == "cpu" or (facts["kind"] == "npu" and may_be(named.device, facts["chip"]))
    same_device = named.device == detected.device or own_name
    faults = [] if named.kind == facts["kind"] and same_device else [f"the device is {facts['chip']}"]
    if "vllm" in named.framework and "vllm" not in named.versions and not libraries["vllm"]:
        faults.append("vllm is not installed")
    if facts.get("engine", "") not in named.framework:
        faults.append(f"a stack that is measured through {facts['engine']} must be named for it")
    for component, version in named.versions.items():
        found = libraries.get(component, "")
        checked = component in ("torch", "cann", "cuda", "nccl") or (component == "vllm" and not _untagged(facts))
        if checked and not re.match(re.escape(version) + r"(?!\d)", found, re.IGNORECASE):
            faults.append(f"{component} is {found or 'not installed'}")
    if faults:
        raise StackMismatch(
            f"{cluster} is configured as {named}, but {' and '.join(faults)}; correct `python`, or name it {detected}"
        )
