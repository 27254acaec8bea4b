# All that mxtune's jobset launcher needs, in one namespace:
#
#     kubectl apply --namespace=NAMESPACE --filename=jobset-role.yaml
#     kubectl create rolebinding mxtune --namespace=NAMESPACE --role=mxtune --user=YOU
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mxtune
rules:
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [create, get, list, watch, delete]  # watch: to wait until one that it replaces has gone
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]  # get: kubectl opens a WebSocket
  # The rest only lets mxtune say why a JobSet has no pods.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [list]
