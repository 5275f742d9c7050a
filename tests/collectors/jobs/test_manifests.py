"""The shipped Kubernetes and Volcano jobs, against their published schemas and a real API server."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml
from prefect_site import eventually, free_port

from opledger.collectors.jobs.submission import Kubernetes
from opledger.collectors.launch.hosts import HostError
from opledger.core.errors import InputError

INDEXED, VOLCANO = (Path(files("opledger.deployments"), f"{name}-job.yaml") for name in ("indexed", "volcano"))


@pytest.fixture
def volcano_crd():
    if not (path := os.environ.get("OPLEDGER_TEST_VOLCANO_CRD")):
        pytest.skip("OPLEDGER_TEST_VOLCANO_CRD does not name Volcano's batch.volcano.sh_jobs.yaml")
    return Path(path)


def test_the_indexed_job_and_volcanos_pod_fit_the_schemas_of_kubernetes():
    service, job = yaml.safe_load_all(INDEXED.read_text())
    (task,) = yaml.safe_load(VOLCANO.read_text())["spec"]["tasks"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "node"}} | task["template"]
    for each in (service, job, pod):
        kubernetes_validate.validate(each, "1.34", strict=True)
    job["spec"]["completionMod"] = "Indexed"
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(job, "1.34", strict=True)


def test_the_volcano_job_fits_the_schema_of_volcano(volcano_crd):
    (version,) = yaml.safe_load(volcano_crd.read_text())["spec"]["versions"]
    schema = jsonschema.Draft4Validator(version["schema"]["openAPIV3Schema"])
    job = yaml.safe_load(VOLCANO.read_text())
    assert (job["apiVersion"], list(schema.iter_errors(job))) == (f"batch.volcano.sh/{version['name']}", [])


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [("kind: Job", "kind: Pod", "exactly one named Job"), ("--join, ", "", "`--join`"), ("\nspec:", "\n[", "manifest")],
)
def test_a_manifest_that_would_measure_nothing_is_refused(tmp_path, old, new, said):
    (tmp_path / "job.yaml").write_text(INDEXED.read_text().replace(old, new))
    with pytest.raises(InputError, match=said):
        Kubernetes(tmp_path / "job.yaml", "tag")


def kubectl(*arguments):
    return subprocess.run(["kubectl", *map(str, arguments)], capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    """etcd, the API server and the controllers, on loopback. With no nodes, pods stay pending."""
    if not all(map(shutil.which, ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl"))):
        pytest.skip("conda-forge's etcd, kubernetes-server and kubernetes-client are not on PATH")
    home, token, port = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(), free_port()
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    subprocess.run(["openssl", "genrsa", "-out", home / "key"], check=True)
    (home / "tokens").write_text(f"{token},admin,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
    config = {"current-context": "test", "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}]}
    config |= {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
    }
    (home / "config").write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | config))
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch, (home / "log").open("w") as log:

        def start(command):
            stack.callback(stack.enter_context(subprocess.Popen(command.split(), cwd=home, stderr=log)).kill)

        patch.setenv("KUBECONFIG", str(home / "config"))
        patch.setenv("KUBECACHEDIR", str(home / "cache"))
        start(f"etcd --listen-client-urls={clients} --advertise-client-urls={clients} --listen-peer-urls={peers}")
        start(
            f"kube-apiserver --etcd-servers={clients} --bind-address=127.0.0.1 --secure-port={port} --cert-dir=. "
            "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --token-auth-file=tokens "
            "--service-account-key-file=key --service-account-signing-key-file=key --service-account-issuer=test"
        )
        eventually(lambda: kubectl("get", "--raw=/readyz") == "ok", "the API server", 120)
        start("kube-controller-manager --kubeconfig=config --secure-port=0 --leader-elect=false")
        yield


@pytest.mark.services
@pytest.mark.usefixtures("control_plane")
def test_an_indexed_job_is_submitted_seen_to_end_and_removed_with_its_pods():
    ours, theirs = Kubernetes(INDEXED, "ours"), Kubernetes(INDEXED, "theirs")
    ours.cancel()
    ours.submit(["--suite=$(HOME) x.yaml"])
    pods = eventually(lambda: json.loads(kubectl("get", "pods", "--output=json"))["items"][1:], "two pods")
    assert pods[0]["spec"]["hostname"] in ("opledger-0", "opledger-1")
    assert pods[0]["spec"]["containers"][0]["args"][-1] == "--suite=$$(HOME) x.yaml"
    with pytest.raises(HostError, match="already exists"):
        theirs.submit([])
    theirs.cancel()
    assert ours.ending() == ""
    kubectl("patch", "job", "opledger", '--patch={"spec": {"activeDeadlineSeconds": 1}}')
    assert eventually(ours.ending, "the job's end") == "failed"
    ours.cancel()
    assert (ours.ending(), kubectl("get", "pods,services", "--output=name")) == ("deleted", "service/kubernetes\n")


@pytest.mark.services
@pytest.mark.usefixtures("control_plane")
def test_a_volcano_job_is_submitted_seen_to_end_and_removed(volcano_crd):
    kubectl("create", "--filename", volcano_crd)
    kubectl("wait", "--for=condition=Established", "--filename", volcano_crd)
    job = Kubernetes(VOLCANO, "ours")
    job.submit([])
    assert job.ending() == ""
    ended = '--patch={"status": {"state": {"phase": "Completed"}}}'
    kubectl("patch", "jobs.batch.volcano.sh", "opledger", "--subresource=status", "--type=merge", ended)
    assert job.ending() == "completed"
    job.cancel()
    assert job.ending() == "deleted"
