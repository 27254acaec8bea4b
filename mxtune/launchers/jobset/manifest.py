"""The JobSet that holds the slices, by GKE's multi-slice conventions."""

import copy
import hashlib
import json
import math
import os
import re
from collections.abc import Iterator

import yaml

from mxtune.errors import InputError
from mxtune.launchers.allocation import holder_script
from mxtune.launchers.base import Reservation
from mxtune.launchers.jobset.template import Object, read_template
from mxtune.launchers.settings import JobSetSettings
from mxtune.launchers.supervisor.masking import MASK, holds_secret
from mxtune.launchers.tpus import count_chips, find_accelerator

OWNER_LABEL = "mxtune/owner"
DIGEST_ANNOTATION = "mxtune/digest"

_TPU = "google.com/tpu"
_POLICY = "cloud.google.com/placement-policy-name"
_NODE_POOL = "cloud.google.com/gke-nodepool"
_PORTS = (8471, 8080)  # within a slice, and between slices
_DYNAMIC_SLICING = re.compile(r"cloud\.google\.com/gke-tpu-(slice|partition)(-.*)?")
# A template taken from another job has these, and they describe that job.
_CONTROLLERS_OWN = re.compile(r"controller-uid|job-name|(batch\.kubernetes\.io|(alpha\.)?jobset\.sigs\.k8s\.io)/.*")
_COORDINATION = re.compile(
    r"MEGASCALE_(NUM_SLICES|SLICE_ID|COORDINATOR_ADDRESS)|JAX_(COORDINATOR_ADDRESS|NUM_PROCESSES|PROCESS_ID)"
)


def build_manifest(reservation: Reservation, settings: JobSetSettings, owner: str) -> Object:
    """The job's container is the first of its pod's."""
    pod = _pod(reservation, settings)
    hosts = reservation.hosts_per_slice
    queue = {"kueue.x-k8s.io/queue-name": settings.queue} if settings.queue else {}
    digest = hashlib.sha256(json.dumps([pod, reservation.slices, hosts, queue], sort_keys=True).encode())
    # Unless Kueue holds it back, a Job's clock runs while its pods wait for nodes.
    waiting = 0 if queue or settings.deadline else reservation.queue_timeout
    job = {
        "parallelism": hosts,
        "completions": hosts,
        "completionMode": "Indexed",
        "backoffLimit": 0,
        "activeDeadlineSeconds": math.ceil(settings.most_seconds(reservation) + waiting),
        "template": pod,
    }
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {
            "name": reservation.name,
            **({"namespace": settings.namespace} if settings.namespace else {}),
            "labels": {"app.kubernetes.io/managed-by": "mxtune", OWNER_LABEL: owner, **queue},
            "annotations": {
                "alpha.jobset.sigs.k8s.io/exclusive-topology": _NODE_POOL,
                DIGEST_ANNOTATION: digest.hexdigest()[:16],
            },
        },
        "spec": {
            "failurePolicy": {"maxRestarts": 0},  # only a driver that is still alive may ask for the slices again
            "ttlSecondsAfterFinished": 600,
            "replicatedJobs": [{"name": "slice", "replicas": reservation.slices, "template": {"spec": job}}],
        },
    }


def pod_spec(manifest: Object) -> Object:
    spec: Object = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    return spec


def cautions(manifest: Object) -> Iterator[str]:
    """What the user's template does that they may not expect."""
    main, *others = pod_spec(manifest)["containers"]
    if any(variable.get("name") == "LIBTPU_INIT_ARGS" for variable in main.get("env", [])):
        yield "each launch replaces the pod template's LIBTPU_INIT_ARGS; flags to keep belong in [baseline]"
    if others:
        yield (
            f"if this driver is killed, container {others[0].get('name')} keeps the slices until the deadline; "
            "under initContainers with restartPolicy: Always, it would not"
        )


def to_yaml(manifest: Object) -> str:
    """For people to read, so variables that look like secrets are masked."""
    shown = copy.deepcopy(manifest)
    spec = pod_spec(shown)
    for container in (*spec["containers"], *spec.get("initContainers", [])):
        for variable in container.get("env", []):
            value = str(variable.get("value", ""))
            if value and holds_secret(variable.get("name", ""), value):
                variable["value"] = MASK.decode()
    return yaml.dump(shown, Dumper=_Dumper, sort_keys=False, width=math.inf)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quotes more than PyYAML would, since Kubernetes reads ``1e3`` as a number and ``n`` as false."""
        style = "|" if "\n" in text else None if re.match(r"[A-Za-z/].", text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def _pod(reservation: Reservation, settings: JobSetSettings) -> Object:
    chips = settings.chips_per_host(reservation.hosts_per_slice)
    path = reservation.folder / os.path.expanduser(settings.pod_template) if settings.pod_template else None
    pod = read_template(path) if path else {"metadata": {}, "spec": {}}
    spec = pod["spec"]
    try:
        _refuse_unsupported(pod)
        main = _take_main_container(spec, settings.image)
        _forget_the_old_job(pod, main)
        _fill_container(main, settings.image, chips, holder_script(reservation.name, settings.idle))
        spec["containers"] = [main, *spec.get("containers", [])]
        _select_nodes(spec, settings, reservation.hosts_per_slice)
        _choose_network(pod)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    spec["restartPolicy"] = "Never"
    return pod if pod["metadata"] else {"spec": spec}


def _refuse_unsupported(pod: Object) -> None:
    spec = pod["spec"]
    selector = spec.get("nodeSelector", {})
    for key in (*pod["metadata"].get("annotations", {}), *pod["metadata"].get("labels", {}), *selector):
        if _DYNAMIC_SLICING.fullmatch(key):
            raise ValueError(f"dynamic slicing is not supported; remove {key}, and use a whole node pool for a slice")
    if pinned := "nodeName" if "nodeName" in spec else _NODE_POOL if _NODE_POOL in selector else "":
        raise ValueError(f"{pinned} would put every slice in one place; remove it")
    if sum(_TPU in _resources(container) for container in spec.get("containers", [])) > 1:
        raise ValueError(f"parallel containers are not supported; ask for {_TPU} in one, which gets all of a host's")


def _resources(container: Object) -> Object:
    resources = container.get("resources", {})
    return {**resources.get("requests", {}), **resources.get("limits", {})}


def _take_main_container(spec: Object, image: str) -> Object:
    """Remove the job's container from `spec`, found by the surest sign that any shows; else make a new one."""
    containers: list[Object] = spec.get("containers", [])
    signs = (
        lambda container: _TPU in _resources(container),
        lambda container: container.get("name") == "mxtune",
        lambda container: container.get("image", image) == image,
        lambda container: not container.keys() & {"command", "args"} and "sidecar" not in container.get("name", ""),
    )
    found = next((index for sign in signs for index, container in enumerate(containers) if sign(container)), None)
    return {"name": "mxtune"} | ({} if found is None else containers.pop(found))


def _forget_the_old_job(pod: Object, container: Object) -> None:
    """Its labels would make our Jobs invalid, and its variables would send our processes to its coordinator."""
    for kind, marks in pod["metadata"].items():
        pod["metadata"][kind] = {key: value for key, value in marks.items() if not _CONTROLLERS_OWN.fullmatch(key)}
    if "env" in container:
        container["env"] = [
            variable
            for variable in container["env"]
            if "valueFrom" in variable or not _COORDINATION.fullmatch(variable.get("name", ""))
        ]


def _fill_container(container: Object, image: str, chips: int, script: str) -> None:
    if str(asked := _resources(container).get(_TPU, chips)) != str(chips):
        raise ValueError(f"it asks for {asked} of {_TPU}, and a host of this slice has {chips} chips; remove that")
    for key in ("args", "livenessProbe", "readinessProbe", "startupProbe"):  # they are about the job's own command
        container.pop(key, None)
    container.update(image=image, command=["sh", "-c", script])
    ports = container.setdefault("ports", [])
    ports += [{"containerPort": port} for port in _PORTS if all(port != own.get("containerPort") for own in ports)]
    security = container.setdefault("securityContext", {})
    if security.get("allowPrivilegeEscalation") is not False:  # Kubernetes refuses the two together
        security.setdefault("privileged", True)
    container.setdefault("resources", {}).setdefault("limits", {})[_TPU] = chips


def _select_nodes(spec: Object, settings: JobSetSettings, hosts: int) -> None:
    wanted = {
        "cloud.google.com/gke-tpu-accelerator": settings.accelerator,
        "cloud.google.com/gke-tpu-topology": settings.topology,
        **({_POLICY: settings.placement_policy} if settings.placement_policy else {}),
    }
    selector = spec.setdefault("nodeSelector", {})
    for label, value in wanted.items():
        if selector.setdefault(label, value) != value:
            raise ValueError(f"it selects {label}: {selector[label]}, and [jobset] says {value}; make them agree")
    if find_accelerator(settings.accelerator).placement_policy and hosts > 1:
        cores = 2 * count_chips(settings.topology)
        selector.setdefault(_POLICY, f"{settings.accelerator}-{cores}-{settings.topology}-placement-policy")  # xpk's
    tolerations = spec.setdefault("tolerations", [])
    if all(toleration.get("key") != _TPU for toleration in tolerations):
        tolerations.append({"key": _TPU, "operator": "Exists"})


def _choose_network(pod: Object) -> None:
    """The host's network, unless the pod claims NICs of its own."""
    spec = pod["spec"]
    names = (*pod["metadata"].get("annotations", {}), *_resources(spec["containers"][0]))
    claims = [
        name for name in names if name.startswith(("networking.gke.io/interfaces", "networking.gke.io.networks/"))
    ]
    claims += ["resourceClaims"] if spec.get("resourceClaims") else []
    if spec.setdefault("hostNetwork", not claims):
        if claims:
            raise ValueError(f"hostNetwork with a NIC claim ({claims[0]}) can wedge the node; remove one of the two")
        spec.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
