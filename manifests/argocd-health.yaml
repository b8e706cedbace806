# Teaches Argo CD the health of Topics and ConsumerGroups:
#   kubectl -n argocd patch configmap argocd-cm --patch-file manifests/argocd-health.yaml
data:
  resource.customizations.health.orderlymq.io_Topic: &health |
    local status = obj.status or {}
    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local ready = conditions.Ready
    if ready == nil or status.observedGeneration ~= obj.metadata.generation then
      return { status = "Progressing", message = "Waiting for the operator" }
    end
    if ready.reason == "ReconcilePaused" then
      return { status = "Suspended", message = ready.message }
    end
    for _, name in ipairs({ "Stalled", "Blocked", "Full" }) do
      if conditions[name] ~= nil and conditions[name].status == "True" then
        return { status = "Degraded", message = conditions[name].message }
      end
    end
    if ready.status == "True" then
      return { status = "Healthy", message = ready.message }
    end
    return { status = ready.reason == "ShardUnreachable" and "Degraded" or "Progressing", message = ready.message }
  resource.customizations.health.orderlymq.io_ConsumerGroup: *health
