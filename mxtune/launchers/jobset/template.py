"""Reads the user's pod template: a pod, a template, a bare spec, or the Job or JobSet that holds one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mxtune.errors import InputError
from mxtune.files import read_text
from mxtune.launchers.allocation import one_line

Object = dict[str, Any]

_TEXT = "tag:yaml.org,2002:str"
_MAPS_OF_TEXT = ("labels", "annotations", "nodeSelector")
# The parts that mxtune reads or adds to. A list of one shape stands for a list of any length.
_CONTAINER = {
    "name": str,
    "image": str,
    "env": [{"name": str}],
    "ports": [{}],
    "securityContext": {},
    "resources": {"limits": {}, "requests": {}},
}
_SHAPE = {
    "metadata": {"labels": {}, "annotations": {}},
    "spec": {
        "containers": [_CONTAINER],
        "initContainers": [_CONTAINER],
        "nodeSelector": {},
        "tolerations": [{}],
        "hostNetwork": bool,
    },
}
_KINDS = {dict: "a map", list: "a list", str: "text", bool: "true or false"}


def read_template(path: Path) -> Object:
    """The pod's ``spec``, and a ``metadata`` of its labels and annotations."""
    try:
        pod = _find_pod(_load(read_text(path)))
        _check_shape(pod, _SHAPE, "")
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not YAML: {one_line(_yaml_problem(error))}; correct it") from None
    except RecursionError:
        raise InputError(f"{path} holds itself, through an alias; write that part out") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    metadata = {key: value for key, value in pod.get("metadata", {}).items() if key in ("labels", "annotations")}
    return {"metadata": metadata, "spec": pod.get("spec", {})}


def _yaml_problem(error: yaml.YAMLError) -> str:
    """Without the line's own text, which may hold a secret."""
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"{error.problem} on line {error.problem_mark.line + 1}"
    return str(error)


def _load(text: str) -> object:
    documents = []
    for node in yaml.compose_all(text, yaml.SafeLoader):
        _keep_text(node)
        documents.append(_without_nulls(yaml.SafeLoader("").construct_document(node)))
    documents = [document for document in documents if document is not None]
    if not documents:
        raise ValueError("it is empty; write a pod template in it, or remove `pod_template` from [jobset]")
    if len(documents) > 1:
        raise ValueError(f"it holds {len(documents)} YAML documents; give the pod template alone, and apply the rest")
    return documents[0]


def _keep_text(node: yaml.Node, is_text: bool = False) -> None:
    """Where Kubernetes wants a string, take ``1.10`` or ``yes`` as it was typed."""
    if isinstance(node, yaml.ScalarNode):
        kind = node.tag.rpartition(":")[2]
        if kind not in ("null", "merge") and (is_text or kind not in ("int", "float", "bool")):
            node.tag = _TEXT
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _keep_text(item, is_text)
    else:
        for key, value in node.value:
            _keep_text(key, True)
            _keep_text(value, is_text or key.value in (*_MAPS_OF_TEXT, "value", "values", "command", "args"))


def _without_nulls(value: object) -> object:
    """A copy in which no part is shared. To Kubernetes, an empty key is an absent one."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _find_pod(document: object) -> Object:
    if not isinstance(document, dict):
        raise ValueError("it is not a pod template; write a map with `spec`, and `metadata` if you need it")
    kind = document.get("kind", "Pod")
    if kind not in ("Pod", "PodTemplate", "PodTemplateSpec", "Job", "JobSet"):
        raise ValueError(f"a {kind} is not supported; give a pod template, a Pod, a Job or a JobSet")
    spec = document.get("spec")
    if isinstance(spec, dict) and "replicatedJobs" in spec:
        jobs = spec["replicatedJobs"]
        if not isinstance(jobs, list) or len(jobs) != 1:
            raise ValueError("several replicated jobs, as Pathways has, are not supported; give the TPU pods' template")
        return _find_pod(jobs[0])
    for holder in (document, spec):
        if isinstance(holder, dict) and "template" in holder:
            return _find_pod(holder["template"])
    if strays := document.keys() - {"apiVersion", "kind", "metadata", "spec", "status"}:
        if "spec" in document or "metadata" in document:
            raise ValueError(f"{min(strays)} is outside `spec`; indent it")
        return {"spec": document}
    return document


def _check_shape(value: Any, shape: object, where: str) -> None:
    kind: Any = shape if isinstance(shape, type) else type(shape)
    if not isinstance(value, kind):
        raise ValueError(f"{where.lstrip('.')} is not {_KINDS[kind]}; correct it, or check its indentation")
    if isinstance(shape, list):
        for index, item in enumerate(value):
            _check_shape(item, shape[0], f"{where}[{index}]")
    elif isinstance(shape, Mapping):
        for key in shape.keys() & value.keys():
            _check_shape(value[key], shape[key], f"{where}.{key}")
