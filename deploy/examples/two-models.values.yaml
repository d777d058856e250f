# The chart's values for two-models.yaml. Neither tenant can see the other's groups or use up its
# memory, and the batch model gives way to the chat model.
tenants:
  chat: {users: [1000], memory: 32Gi}
  batch: {users: [2000], memory: 16Gi, priority: low}
