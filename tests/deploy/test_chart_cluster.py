"""The chart and the examples on a real API server, with fake nodes."""

import contextlib
import itertools
import json
from pathlib import Path

import pytest
from control_plane import ControlPlane
from deploy_tools import CHART, DEPLOY, example, pod_of, render, yaml

pytestmark = [pytest.mark.xdist_group("cluster"), pytest.mark.timeout(600)]

GPU_NODES = ["gpu-0", "gpu-1", "gpu-2"]
ENFORCE = "pod-security.kubernetes.io/enforce"
MONITORING = {name: {"enabled": True} for name in ("podMonitor", "prometheusRule", "dashboard")}
RDMA = {"enabled": True, "resources": {"rdma/shared": 1}, "gidIndex": 3}
VARIANTS = {
    "default": {},
    "rdma": {
        "rdma": RDMA,
        "hostNetwork": True,
        "tls": {"mode": "secret", "secretName": "own"},
        "update": {"strategy": "OnDelete"},
        "priorityClassName": "system-node-critical",
    },
    "shared": {
        "tls": {"mode": "certManager"},
        **MONITORING,
        **example("two-models.values.yaml")[0],
    },
    "cpu": {"gpu": {"enabled": False}, "tls": {"mode": "insecure"}},
}
numbers = itertools.count()


def schema_of(sketch):
    if sketch == "map":
        return {"type": "object", "additionalProperties": {"type": "string"}}
    if isinstance(sketch, list):
        return {"type": "array", "items": schema_of(sketch[0])}
    if isinstance(sketch, dict):
        return {"type": "object", "properties": {k: schema_of(v) for k, v in sketch.items()}}
    return {"type": sketch}


def define(plane, group, kind, spec):
    plural, schema = f"{kind.lower()}s", {"openAPIV3Schema": schema_of({"spec": spec})}
    definition = {
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }
    plane.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)

    def is_served():
        listed = plane.run("kubectl", "api-resources", "--api-group", group, "--output=name")
        return f"{plural}.{group}" in listed.split()

    return is_served


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        plane = ControlPlane(stack, tmp_path_factory.mktemp("plane"))
        groups = yaml.safe_load(Path(__file__).with_name("custom_resources.yaml").read_text())
        checks = [define(plane, g, *kind) for g, kinds in groups.items() for kind in kinds.items()]
        plane.start_controllers()
        taint = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
        for name in GPU_NODES:
            metadata = {"name": name, "labels": {"nvidia.com/gpu.present": "true"}}
            plane.call("POST", "/api/v1/nodes", {"metadata": metadata, "spec": {"taints": [taint]}})
        plane.call("POST", "/api/v1/nodes", {"metadata": {"name": "plain"}})
        runtime = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
        plane.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", runtime)
        plane.until(lambda: all(check() for check in checks), "the custom resources are served")
        yield plane


class Namespace:
    def __init__(self, plane, level="privileged"):
        self.plane, self.name = plane, f"test-{next(numbers)}"
        metadata = {"name": self.name, "labels": {ENFORCE: level}}
        plane.call("POST", "/api/v1/namespaces", {"metadata": metadata})
        plane.until(lambda: self.items("serviceaccounts"), "the namespace has its account")

    def items(self, resource, *group):
        return self.plane.items(self.name, resource, *group)

    def helm(self, verb, values, *flags, how=ControlPlane.run):
        command = ("helm", verb, "expertd", CHART, "--namespace", self.name, "--values", "-")
        return how(self.plane, *command, *flags, text=json.dumps(values))

    def kubectl(self, *args, text=""):
        return self.plane.run("kubectl", "--namespace", self.name, *args, text=text)

    def pods(self):
        """By the node that the controller has meant each for."""
        pods = {}
        for pod in self.items("pods"):
            affinity = pod["spec"]["affinity"]["nodeAffinity"]
            (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"][
                "nodeSelectorTerms"
            ]
            pods.setdefault(term["matchFields"][0]["values"][0], []).append(pod)
        return pods

    def until_tags(self, tags):
        """Until those nodes, and no others, each have one pod of that image."""

        def seen():
            pods = self.pods()
            return {n: [tag_of(p) for p in pods[n]] for n in pods} == {n: [tags[n]] for n in tags}

        self.plane.until(seen, f"the pods are {tags}")

    def report(self, pod, ready, **status):
        """As kubelet would, and long enough ago for minReadySeconds."""
        condition = {"type": "Ready", "status": str(ready)}
        condition["lastTransitionTime"] = "2020-01-01T00:00:00Z"
        path = f"/api/v1/namespaces/{self.name}/pods/{pod['metadata']['name']}/status"
        self.plane.call("PATCH", path, {"status": {"conditions": [condition], **status}})

    def daemons(self):
        (daemons,) = self.items("daemonsets", "apis/apps/v1")
        return daemons

    def until_available(self, count):
        def available():
            return self.daemons()["status"].get("numberAvailable") == count

        self.plane.until(available, f"{count} are available")

    def until_observed(self):
        def observed():
            daemons = self.daemons()
            return daemons["status"].get("observedGeneration") == daemons["metadata"]["generation"]

        self.plane.until(observed, "the controller has acted on the change")

    def roll(self, nodes, old, new):
        """Plays kubelet through a rolling update, which must wait for each node in turn."""
        tags = dict.fromkeys(nodes, old)

        def waiting():
            pods = self.pods()
            return [pods[n][0] for n in pods if tags[n] == old and tag_of(pods[n][0]) == new]

        for _ in nodes:
            self.plane.until(waiting, "a pod is replaced")
            self.until_observed()
            (pod,) = waiting()
            tags |= {node: new for node, pods in self.pods().items() if pod in pods}
            self.until_tags(tags)
            self.report(pod, True)
        self.until_available(len(nodes))

    def certificates(self):
        return [each["data"] for each in self.items("secrets") if "tls.key" in each["data"]]


def tag_of(pod):
    return pod["spec"]["containers"][0]["image"].partition(":")[2]


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_installs_upgrades_and_uninstalls_with_a_pod_for_each_node(plane, variant):
    values, space = VARIANTS[variant], Namespace(plane)
    nodes = [*GPU_NODES, "plain"] if variant == "cpu" else GPU_NODES
    if variant == "rdma":
        secret = {"metadata": {"name": "own"}, "data": render({})["Secret"]["data"]}
        plane.call("POST", f"/api/v1/namespaces/{space.name}/secrets", secret)
    rendered = space.helm("template", values)
    space.kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", text=rendered)

    assert "WARNING" not in space.helm("install", values, "--set=image.tag=old")
    space.until_tags(dict.fromkeys(nodes, "old"))
    for (pod,) in space.pods().values():
        assert pod["spec"]["priority"] >= 1_000_000_000
        space.report(pod, True)
    space.until_available(len(nodes))
    certificates = space.certificates()
    assert len(certificates) == (variant in ("default", "rdma"))

    space.helm("upgrade", values, "--set=image.tag=new")
    space.until_observed()
    if variant == "rdma":
        space.until_tags(dict.fromkeys(nodes, "old"))
        space.kubectl("delete", "pod", space.pods()["gpu-1"][0]["metadata"]["name"], "--wait=false")
        space.until_tags({"gpu-0": "old", "gpu-1": "new", "gpu-2": "old"})
    else:
        space.roll(nodes, "old", "new")
    if variant == "default":
        plane.run("helm", "rollback", "expertd", "--namespace", space.name)
        space.roll(nodes, "new", "old")
    assert space.certificates() == certificates

    plane.run("helm", "uninstall", "expertd", "--namespace", space.name)
    space.until_tags({})
    assert not space.kubectl("get", "--ignore-not-found", "-f", "-", text=rendered)


def test_a_selector_that_fits_no_node_is_warned_of(plane):
    values = {"nodeSelector": {"nvidia.com/gpu.present": "yes"}, "tls": {"mode": "insecure"}}
    assert "there is no such node" in Namespace(plane).helm("install", values, "--dry-run=server")


def test_a_pod_that_is_not_ready_is_found_through_the_service(plane):
    space = Namespace(plane)
    space.helm("install", {}, "--set=image.tag=old")
    space.until_tags(dict.fromkeys(GPU_NODES, "old"))
    (pod,) = space.pods()["gpu-0"]
    space.report(pod, False, podIP="192.0.2.7", podIPs=[{"ip": "192.0.2.7"}])

    def endpoints():
        slices = space.items("endpointslices", "apis/discovery.k8s.io/v1")
        return [endpoint for each in slices for endpoint in each["endpoints"] or []]

    (endpoint,) = plane.until(endpoints, "it is listed")
    assert endpoint["addresses"] == ["192.0.2.7"] and endpoint["conditions"]["ready"]
    (service,) = space.items("services")
    assert service["spec"]["clusterIP"] == "None"
    name = f"{service['metadata']['name']}.{space.name}.svc"
    assert f"--peers={name}" in pod["spec"]["containers"][0]["args"]


@pytest.mark.parametrize(
    ("level", "setting", "words"),
    [
        ("baseline", "gpu.enabled=true", f"{ENFORCE}=privileged"),
        ("privileged", "gpu.runtimeClassName=nvida", "gpu.runtimeClassName"),
        ("privileged", "priorityClassName=none", "priorityClassName"),
        ("privileged", "tls.mode=secret,tls.secretName=none", "tls.secretName"),
        ("privileged", "tenants.chat.memory=lots", "/tenants/chat/memory"),
    ],
)
def test_an_install_that_would_give_no_daemon_fails_and_makes_nothing(plane, level, setting, words):
    space = Namespace(plane, level)
    result = space.helm("install", {}, "--set", setting, how=ControlPlane.attempt)
    assert result.returncode and words in result.stderr
    assert not space.items("secrets") and not space.items("services")


@pytest.mark.parametrize(
    ("name", "level", "pods"),
    [
        ("sidecar", "baseline", 1),
        ("sidecar", "restricted", 1),
        ("two-models", "privileged", 2),
        ("bench", "privileged", 2),
        ("pool", "privileged", 6),
    ],
)
def test_an_example_gets_its_pods(plane, name, level, pods):
    space = Namespace(plane, level)
    space.kubectl("create", "--validate=strict", "-f", DEPLOY / "examples" / f"{name}.yaml")
    plane.until(lambda: len(space.items("pods")) == pods, "its pods are admitted")


def test_baseline_is_really_enforced(plane):
    space, spec = Namespace(plane, "baseline"), pod_of(example("two-models.yaml")[0])
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "chat"}, "spec": spec}
    result = plane.attempt("kubectl", "-n", space.name, "create", "-f", "-", text=json.dumps(pod))
    assert result.returncode and "hostPath" in result.stderr
